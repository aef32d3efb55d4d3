package host

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Spawn starts cmd detached, and returns its pid in the guest at once. cmd has no
// streams: use Attach and Control, or Exec with Detach to follow it from its start.
func (s *Sandbox) Spawn(ctx context.Context, cmd Command) (pid int, err error) {
	if err := cmd.CheckSpawn(); err != nil {
		return 0, err
	}
	ctx, started := context.WithCancel(ctx)
	defer started()
	cmd.Detach, cmd.Started = true, func(p int) { pid = p; started() }
	if _, err := s.Exec(ctx, cmd); pid == 0 {
		return 0, cmp.Or(err, errkind.Mark(errors.New("the guest gave no pid"), wire.ErrProtocol))
	}
	return pid, nil
}

// Processes lists the commands that run, and the detached ones that ended lately, oldest first.
func (s *Sandbox) Processes(ctx context.Context) ([]sandbox.Process, error) {
	table, err := s.inner.Guest().Processes(ctx)
	all := make([]sandbox.Process, len(table))
	for i, p := range table {
		e := p.Exec
		all[i] = sandbox.Process{
			PID: p.PID, Argv: e.Argv, Env: e.Env, User: e.User, Workdir: e.Dir, Tag: e.Tag,
			Start: e.Service, Detached: e.Detach, Terminal: e.Terminal, Started: time.Unix(0, p.Started), OOMKilled: p.Exit.OOMKilled,
		}
		if p.Ended != 0 {
			all[i].Ended, all[i].Exit = time.Unix(0, p.Ended), new(Exit(p.Exit))
		}
	}
	return all, s.inner.Explain(err)
}

// Attach follows a process to its end, and returns how it ended, also if that was
// a while ago. If ctx ends first, the process runs on.
func (s *Sandbox) Attach(ctx context.Context, pid int, a sandbox.Attachment) (Exit, error) {
	exit, err := s.inner.Guest().Attach(ctx, wire.Attach{PID: pid, Replay: a.Replay, NoFollow: a.NoFollow}, guest.Streams{
		Stdin: a.Stdin, Stdout: a.Stdout, Stderr: a.Stderr, MaxOutput: a.MaxOutput, Signals: a.Signals, Resize: a.Resize, Started: a.Started,
	})
	return Exit(exit), s.inner.Explain(err)
}

// Control resizes, feeds or signals a running process. It waits while the process
// does not read its input.
func (s *Sandbox) Control(ctx context.Context, pid int, c sandbox.Control) error {
	return s.inner.Explain(s.inner.Guest().Control(ctx, wire.Control{
		PID: pid, Size: c.Resize, Input: c.Input, EndInput: c.EndInput, Signal: int(c.Signal), Group: c.Group,
	}))
}

// Usage returns the guest's own account of its CPUs, memory and disk.
func (s *Sandbox) Usage(ctx context.Context) (sandbox.Usage, error) {
	usage, err := s.inner.Guest().Usage(ctx)
	return sandbox.Usage(usage), s.inner.Explain(err)
}
