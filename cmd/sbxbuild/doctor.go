package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/doctor"
	"github.com/sbxkit/sbxkit/internal/base/home"
)

func newDoctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor [REF]",
		Short: "Say whether this machine can build templates, and how to get what is missing",
		Long: `Say whether this machine can build templates, and how to get what is missing.

Given REF, try what a pull, a push and a prune need of that store instead, and name
each missing right or feature. That writes a few small objects, and deletes them.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				store, err := openStore(cmd, args[0])
				if err != nil {
					return err
				}
				report := doctor.Store(cmd.Context(), store)
				return cmp.Or(cmd.Context().Err(), cli.Print(cmd, report, report.WriteText), report.Err())
			}
			dirs, err := home.Find("")
			if err != nil {
				return err
			}
			report, err := doctor.Builder(cmd.Context(), dirs)
			if err != nil {
				return err
			}
			return cmp.Or(cli.Print(cmd, report, report.WriteText), report.Err())
		},
	}
}
