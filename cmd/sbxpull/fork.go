package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func init() {
	var flags startFlags
	var count int
	cmd := &cobra.Command{
		Use:   "fork ID [--count N]",
		Short: "Clone a sandbox as it is now, and print an id a line",
		Long: `Clone a sandbox with its memory, disk and background processes. The clones keep its
variables, labels, allowlist and deadline, unless flags say otherwise, and get no port,
secret or injection of its. The sandbox goes on, and they outlive it.`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			opts, err := flags.options()
			if err != nil {
				return err
			}
			sandbox, err := findSandbox(cmd, args[0])
			if err != nil {
				return err
			}
			forks, err := sandbox.Fork(cmd.Context(), count, opts)
			if err != nil {
				return err
			}
			var all []host.SandboxInfo
			for _, fork := range forks {
				all = append(all, fork.Info())
				reportPorts(cmd, fork.Info().Ports)
			}
			return cli.Print(cmd, all, func(w io.Writer) {
				for _, info := range all {
					fmt.Fprintln(w, info.ID)
				}
			})
		},
	}
	flags.addGrants(cmd)
	cmd.Flags().IntVar(&count, "count", 1, "how many clones to make")
	root.AddCommand(cmd)
}
