package builder

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
)

// offerShell lets the author look around a guest in which a command has failed,
// with that command's user, directory and variables.
func (b *build) offerShell(ctx context.Context, g *guest.Client, failed guest.Command, cause error) {
	if !b.opts.ShellOnFailure || ctx.Err() != nil {
		return
	}
	if stage, ok := errors.AsType[*StageError](cause); ok {
		cause = stage.Err // its output is on the screen already
	}
	b.log.Printf("%v; opening a shell in the guest: the build ends when you leave it", cause)
	if err := runShell(ctx, g, failed); err != nil {
		b.warn("the shell did not run: %v", err)
	}
}

// runShell writes to stderr, since stdout is for results. With no terminal it
// reads commands from stdin.
func runShell(ctx context.Context, g *guest.Client, like guest.Command) error {
	command := guest.Command{
		Argv: terminal.Shell(), Env: like.Env, User: like.User, Dir: like.Dir,
		Stdin: os.Stdin, Stdout: os.Stderr, Stderr: os.Stderr,
	}
	if terminal.Is(os.Stdin) {
		pty, detach, err := terminal.Attach(true)
		if err != nil {
			return err
		}
		defer detach()
		command.Terminal, command.Env = pty, slices.Concat([]string{terminal.Env()}, like.Env)
	}
	_, err := g.Exec(ctx, command)
	return err
}
