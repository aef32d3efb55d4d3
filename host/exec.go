package host

import (
	"context"
	"errors"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest"
)

// Exec runs cmd to its end; a status other than zero is no error. If ctx ends
// first, the program's process group is killed. What the program leaves running
// stays. If it was not found, the error is fs.ErrNotExist.
func (s *Sandbox) Exec(ctx context.Context, cmd Command) (Exit, error) {
	if len(cmd.Argv) == 0 {
		return Exit{}, errkind.Invalid(errors.New("the command is empty"))
	}
	if err := guest.CheckEnv(cmd.Env); err != nil {
		return Exit{}, errkind.Invalid(err)
	}
	exit, err := s.inner.Guest().Exec(ctx, guest.Command{
		Argv: cmd.Argv, Env: cmd.Env, User: cmd.User, Dir: cmd.Workdir,
		Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr, MaxOutput: cmd.MaxOutput,
		Terminal: (*guest.Terminal)(cmd.Terminal), Signals: cmd.Signals,
	})
	return Exit(exit), s.inner.Explain(err)
}
