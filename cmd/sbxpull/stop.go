package main

import (
	"errors"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func init() {
	root.AddCommand(&cobra.Command{
		Use:               "stop ID...",
		Short:             "Stop sandboxes and remove their files",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			result := struct {
				Stopped []string `json:"stopped"`
			}{[]string{}}
			var failures error
			for _, id := range args {
				sandbox, err := findSandbox(cmd, id)
				if err == nil {
					err = sandbox.Stop(cmd.Context())
				}
				if err == nil {
					result.Stopped = append(result.Stopped, sandbox.ID())
				}
				failures = errors.Join(failures, err)
			}
			return errors.Join(failures, cli.Print(cmd, result, func(io.Writer) {}))
		},
	})
}
