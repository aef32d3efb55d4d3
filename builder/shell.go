package builder

import (
	"context"
	"os"

	"github.com/sbxkit/sbxkit/internal/guest"
)

// offerShell lets the author look around a guest in which a command has failed,
// with that command's user, directory and variables.
func (b *build) offerShell(ctx context.Context, g *guest.Client, failed guest.Command, cause error) {
	if !b.opts.ShellOnFailure || ctx.Err() != nil {
		return
	}
	b.log.Printf("%v\nopening a shell in the guest; the build ends when you leave it", cause)
	command := guest.Command{
		Argv: []string{shell}, Env: failed.Env, User: failed.User, Dir: failed.Dir,
		Stdin: os.Stdin, Stdout: os.Stderr, Stderr: os.Stderr,
	}
	if _, err := g.Exec(ctx, command); err != nil {
		b.warn("there is no shell: %v", err)
	}
}
