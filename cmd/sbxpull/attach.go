package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() {
	var streams streamFlags
	var noReplay, noFollow bool
	cmd := &cobra.Command{
		Use:   "attach ID PID",
		Short: "Print a command's kept output and the rest, and exit with its status",
		Long: "Print a command's kept output and the rest, and exit with its status. Ctrl-C leaves it\n" +
			"running. With -i and a command that has a terminal, Ctrl-C goes to it, and Ctrl-] leaves.",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			pid, err := parsePID(args[1])
			if err != nil {
				return err
			}
			s, err := findSandbox(cmd, args[0])
			if err != nil {
				return sandboxFailure(err)
			}
			return streams.follow(cmd, func(a sandbox.Attachment) (host.Exit, error) {
				a.Replay, a.NoFollow = !noReplay, noFollow
				if !streams.interactive {
					return s.Attach(cmd.Context(), pid, a)
				}
				a.Stdin = cmd.InOrStdin()
				return attachWithInput(cmd.Context(), s, pid, a)
			})
		},
	}
	f := cmd.Flags()
	f.BoolVarP(&streams.interactive, "interactive", "i", false, "pass on input, and its end")
	f.BoolVar(&noReplay, "no-replay", false, "leave out the kept output")
	f.BoolVar(&noFollow, "no-follow", false, "print only the kept output, and exit with 0")
	cmd.MarkFlagsMutuallyExclusive("no-follow", "no-replay")
	cmd.MarkFlagsMutuallyExclusive("no-follow", "interactive")
	root.AddCommand(cmd)
}

// attachWithInput lends this terminal to a process that has one.
func attachWithInput(ctx context.Context, s *host.Sandbox, pid int, a sandbox.Attachment) (host.Exit, error) {
	table, err := s.Processes(ctx)
	if err != nil {
		return host.Exit{}, err
	}
	if terminal.Is(os.Stdin) && slices.ContainsFunc(table, func(p sandbox.Process) bool { return p.PID == pid && p.Terminal && p.Exit == nil }) {
		t, detach, err := terminal.Attach(true)
		if err != nil {
			return host.Exit{}, err
		}
		defer detach()
		_ = s.Control(ctx, pid, sandbox.Control{Resize: t.Size}) // Attach says so if it has ended
		a.Stdin, a.Resize = untilEscape{a.Stdin}, t.Resize
	}
	exit, err := s.Attach(ctx, pid, a)
	if errors.Is(err, errEscape) {
		return host.Exit{}, nil
	}
	return exit, err
}

var errEscape = errors.New("the escape key was typed")

type untilEscape struct{ io.Reader }

func (r untilEscape) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if i := bytes.IndexByte(p[:n], 0x1d); i >= 0 {
		return i, errEscape
	}
	return n, err
}
