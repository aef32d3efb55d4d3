package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
)

func init() {
	var flags startFlags
	var streams streamFlags
	cmd := &cobra.Command{
		Use:   "run REF [-- CMD...]",
		Short: "Restore a sandbox, run a command in it, and remove it",
		Long: "Restore a sandbox, run a command in it, remove it, and exit with the command's status.\n" +
			"With no command, -i or -t gives a shell, -p serves until Ctrl-C, and otherwise the\n" +
			"image's ENTRYPOINT and CMD run.",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, err := flags.start(cmd, args[0], true)
			if err != nil {
				return sandboxFailure(err)
			}
			err = runIn(cmd, sandbox, &streams, args[1:])
			if errors.Is(err, host.ErrPaused) { // whoever paused it wants it kept
				return err
			}
			if stopErr := sandbox.Stop(context.WithoutCancel(cmd.Context())); stopErr != nil {
				return sandboxFailure(stopErr)
			}
			return err
		},
	}
	flags.add(cmd)
	streams.add(cmd)
	root.AddCommand(cmd)
}

func runIn(cmd *cobra.Command, sandbox *host.Sandbox, streams *streamFlags, argv []string) error {
	switch {
	case len(argv) > 0:
	case streams.interactive || streams.tty:
		argv = terminal.Shell()
	case len(sandbox.Info().Ports) > 0:
		fmt.Fprintf(cmd.ErrOrStderr(), "sandbox %s is ready; Ctrl-C removes it\n", sandbox.ID())
		return sandboxFailure(sandbox.Wait(cmd.Context()))
	default:
		config, err := sandbox.Config(cmd.Context())
		if err != nil {
			return sandboxFailure(err)
		}
		if argv = slices.Concat(config.Process.Entrypoint, config.Process.Cmd); len(argv) == 0 {
			return sandboxFailure(errors.New("the image has no CMD: give a command after --"))
		}
		if start := config.Start; start != nil && commandLine(start.Argv) == commandLine(argv) {
			fmt.Fprintln(cmd.ErrOrStderr(), "warning: the image's CMD is running already, as the template's start, and now runs a second time: "+
				"to use the first, give -p PORT, -it, or a command after --")
		}
	}
	return streams.exec(cmd, sandbox, host.Command{Argv: argv})
}

// commandLine is the same for a command with and without a shell around it.
func commandLine(argv []string) string {
	return strings.TrimPrefix(strings.TrimPrefix(strings.Join(argv, " "), "/bin/sh -c "), "exec ")
}
