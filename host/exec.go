package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest"
)

const maxTag = 1024

// Exec runs cmd to its end; a status other than zero is no error. If ctx ends
// first, the program's process group is killed, unless it is detached. What it
// leaves running stays. If it was not found, the error is fs.ErrNotExist.
func (s *Sandbox) Exec(ctx context.Context, cmd Command) (Exit, error) {
	if len(cmd.Argv) == 0 {
		return Exit{}, errkind.Invalid(errors.New("the command is empty"))
	}
	if cmd.Timeout < 0 || len(cmd.Tag) > maxTag {
		return Exit{}, errkind.Invalid(fmt.Errorf("a timeout cannot be negative, nor a tag longer than %d bytes", maxTag))
	}
	if err := guest.CheckEnv(cmd.Env); err != nil {
		return Exit{}, errkind.Invalid(err)
	}
	exit, err := s.inner.Guest().Exec(ctx, guest.Command{
		Argv: cmd.Argv, Env: cmd.Env, User: cmd.User, Dir: cmd.Workdir,
		Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr, MaxOutput: cmd.MaxOutput,
		Terminal: (*guest.Terminal)(cmd.Terminal), Signals: cmd.Signals,
		Timeout: cmd.Timeout, Tag: cmd.Tag, ExistingDir: cmd.ExistingWorkdir, Detach: cmd.Detach, OpenStdin: cmd.OpenStdin, Started: cmd.Started,
	})
	return Exit(exit), s.inner.Explain(err)
}
