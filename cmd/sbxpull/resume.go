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
		Use:   "resume ID|REF",
		Short: "Run a paused sandbox again, and print the id that it had",
		Long: `A sandbox that was paused on this host keeps its allowlist, ports and time-to-live,
unless flags say otherwise, and fetches its secrets and injected values anew. One that
comes from a store gets only what the flags grant.`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			opts, err := flags.options()
			if err != nil {
				return err
			}
			h, err := openSandboxes(cmd)
			if err != nil {
				return err
			}
			sandbox, err := h.Resume(cmd.Context(), args[0], opts)
			if err != nil {
				return err
			}
			reportPorts(cmd, sandbox.Info().Ports)
			return cli.Print(cmd, sandbox.Info(), func(w io.Writer) { fmt.Fprintln(w, sandbox.ID()) })
		},
	}
	flags.addGrants(cmd)
	root.AddCommand(cmd)
}
