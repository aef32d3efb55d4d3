package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/doctor"
)

// examineStore is doctor with a reference.
func examineStore(cmd *cobra.Command, reference string) error {
	store, err := openStore(cmd, reference)
	if err != nil {
		return err
	}
	report := doctor.Store(cmd.Context(), store)
	return cmp.Or(cmd.Context().Err(), cli.Print(cmd, report, report.WriteText), report.Err())
}
