package main

import (
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
)

func init() {
	var process processFlags
	var streams streamFlags
	var detach bool
	var tag string
	cmd := &cobra.Command{
		Use:               "exec ID -- CMD...",
		Short:             "Run a command in a sandbox, and exit with its status",
		Args:              cobra.MinimumNArgs(2),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			env, err := process.environment()
			if err != nil {
				return sandboxFailure(err)
			}
			sandbox, err := findSandbox(cmd, args[0])
			if err != nil {
				return sandboxFailure(err)
			}
			command := host.Command{Argv: args[1:], Env: env, User: process.user, Workdir: process.workdir, Tag: tag}
			if detach {
				return streams.spawn(cmd, sandbox, command)
			}
			return streams.exec(cmd, sandbox, command)
		},
	}
	process.add(cmd)
	streams.add(cmd)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "print the guest's pid and return; with -i, keep the input open for attach -i")
	cmd.Flags().StringVar(&tag, "tag", "", "show `TEXT` beside the command in top")
	cmd.MarkFlagsMutuallyExclusive("detach", "max-output")
	root.AddCommand(cmd)
}
