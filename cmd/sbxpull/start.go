package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func init() {
	var flags startFlags
	cmd := &cobra.Command{
		Use:   "start REF",
		Short: "Restore a sandbox, and print its id when it is ready",
		Long: "Restore a sandbox, and print its id when it is ready. It runs until `sbxpull stop`.\n" +
			"What is missing is pulled; a cached tag is used without asking the store.",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, err := flags.start(cmd, args[0], false)
			if err != nil {
				return err
			}
			return cli.Print(cmd, sandbox.Info(), func(w io.Writer) { fmt.Fprintln(w, sandbox.ID()) })
		},
	}
	flags.add(cmd)
	root.AddCommand(cmd)
}
