package dockerfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"

	"golang.org/x/crypto/ssh/agent"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
)

// job is a RUN step that is ready to run.
type job struct {
	command guest.Command
	mounts  []wire.Mount
	agents  map[string]agent.Agent // by their sockets in the guest
	offline bool
	// dir is for the runner's own files. It does not exist yet.
	dir string
	// The files of the drives; project and state may be empty.
	rootfs, project, state string
}

// runner runs a job, and writes what it changed as a plain layer.
type runner interface {
	// prepare does ahead of a job what needs none of its files.
	prepare(ctx context.Context)
	run(ctx context.Context, j job, layer io.Writer) error
}

// runJob shows the job's output, and adds the end of it to a failure.
func (b *Build) runJob(ctx context.Context, j job, layer io.Writer) error {
	output := b.opts.Log.Live("run")
	j.command.Stdout, j.command.Stderr = output.Stream(), output.Stream()
	err := b.runner.run(ctx, j, layer)
	if tail := output.Finish(); tail != "" && errors.Is(err, ErrStep) {
		return fmt.Errorf("%w\nits last output:\n  | %s", err, strings.ReplaceAll(tail, "\n", "\n  | "))
	}
	return err
}

// vmRunner gives each job a VM of its own.
type vmRunner struct {
	Options
	cache    *stepcache.Cache
	prepared bool
	standby  *standby // nil if each job has to boot
}

func (r *vmRunner) run(ctx context.Context, j job, layer io.Writer) error {
	spec := r.Boot()
	spec.Step, spec.Dir, spec.Rootfs, spec.Project, spec.State = true, j.dir, j.rootfs, j.project, j.state
	if spec.Network = r.Network; j.offline {
		spec.Network.Policy = egress.Policy{}
	}
	m, err := r.start(ctx, spec)
	if err != nil {
		return err
	}
	defer m.Close()
	if err := m.Guest.Prepare(ctx, wire.Prepare{Mounts: j.mounts}); err != nil {
		return errkind.Mark(m.Explain(err), ErrStep)
	}
	serving, stop := context.WithCancel(ctx)
	defer stop()
	for socket, lent := range j.agents {
		go serveAgent(serving, m.Guest, socket, lent)
	}
	if err := r.execute(ctx, m.Machine, spec, j.command); err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		r.afterFailure(ctx, m.Machine, j)
		return errkind.Mark(errors.Join(err, m.Offline), ErrStep)
	}
	ctx, cancel := context.WithTimeout(ctx, max(r.StepTimeout, defaultStepTimeout))
	defer cancel()
	if err := m.Guest.ExportLayer(ctx, layer); err != nil {
		return fmt.Errorf("saving its layer: %w", m.Explain(err))
	}
	return nil
}

// execute runs the command, and says in what way it failed.
func (r *vmRunner) execute(ctx context.Context, m *machine.Machine, spec boot.Spec, command guest.Command) error {
	limited, cancel := context.WithTimeout(ctx, r.StepTimeout)
	defer cancel()
	exit, err := m.Guest.Exec(limited, command)
	switch {
	case err != nil && limited.Err() != nil:
		return fmt.Errorf("it was still running after %s: if it is slow and not stuck, raise --step-timeout", r.StepTimeout)
	case errors.Is(err, fs.ErrNotExist) && command.Argv[0] == "/bin/sh":
		return fmt.Errorf(`the image has no shell: write RUN ["program", "argument"], or set SHELL (%w)`, err)
	case err != nil:
		return m.Explain(err)
	case exit.Code == 0:
		return nil
	}
	return cmp.Or(exit.Shortage(spec.Memory, spec.Disk), fmt.Errorf("it exited with status %d", exit.Code))
}

// afterFailure offers the VM to the author, and then flushes the cache mounts:
// what a failed step has downloaded makes the next try quicker.
func (r *vmRunner) afterFailure(ctx context.Context, m *machine.Machine, j job) {
	if m.Err() != nil {
		return
	}
	if r.OnFailure != nil {
		j.command.Stdout, j.command.Stderr = nil, nil
		r.OnFailure(ctx, m, j.command)
	}
	if j.state != "" {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		_ = m.Guest.Flush(ctx, 0, 0) // the journal keeps the drive whole regardless
	}
}
