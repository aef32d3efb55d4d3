package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/doctor"
	"github.com/sbxkit/sbxkit/internal/base/home"
)

func init() { root.AddCommand(newDoctorCommand()) }

func newDoctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Say whether this machine can build templates, and how to get what is missing",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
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
