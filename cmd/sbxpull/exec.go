package main

import (
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
)

func init() { root.AddCommand(newExecCommand()) }

func newExecCommand() *cobra.Command {
	var process processFlags
	var streams streamFlags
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
			return streams.exec(cmd, sandbox, host.Command{Argv: args[1:], Env: env, User: process.user, Workdir: process.workdir})
		},
	}
	process.add(cmd)
	streams.add(cmd)
	return cmd
}
