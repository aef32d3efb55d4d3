package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/selftest"
	"github.com/sbxkit/sbxkit/internal/base/home"
)

// withSelfTest gives the doctor command its flag --selftest.
func withSelfTest(doctor *cobra.Command) *cobra.Command {
	wanted := doctor.Flags().Bool("selftest", false, "also build a tiny template; restore, fork, pause and resume it; and time each phase")
	vmm := doctor.Flags().String("vmm", "auto", "the `VMM` for --selftest: auto, firecracker or qemu")
	examine := doctor.RunE
	doctor.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case !*wanted && cmd.Flags().Changed("vmm"):
			return cli.Usagef("--vmm chooses the VMM for --selftest: add that")
		case !*wanted:
			return examine(cmd, args)
		case len(args) > 0:
			return cli.Usagef("--selftest tries this machine and no store: run it without %s", args[0])
		}
		dirs, err := home.Find("")
		if err != nil {
			return err
		}
		report, err := selftest.Run(cmd.Context(), dirs, *vmm)
		if report == nil {
			return err
		}
		return cmp.Or(cli.Print(cmd, report, report.WriteText), err, report.Err())
	}
	return doctor
}
