package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/vm/probe"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	defaultHookTimeout = time.Minute
	// A server may take other paths for its first requests than for later ones.
	exerciseRequests = 3
	exerciseTimeout  = 10 * time.Second
)

// start brings the launched VM to warm or to running, and then answers. If it
// cannot, it answers when nothing is left of the sandbox.
func (s *supervisor) start(watch *control.Stopwatch, reply answer) {
	if !s.spec.Warm {
		s.resources.Acquire(s.ctx, s.spec.Options) // while the VMM starts
	}
	if s.abandon(cmp.Or(s.record.Reserve(s.spec.Dirs), s.record.Write()), reply) {
		return
	}
	s.aside(func() error { return s.load(watch) }, func(err error) {
		if s.abandon(err, reply) {
			return
		}
		go s.followGuest()
		if !s.spec.Warm {
			s.claim(s.spec.Options, watch, func() error { return nil }, reply)
			return
		}
		s.enter(warm)
		s.record.Phases = watch.Phases
		s.announce(sandbox.StateWarm, reply)
	})
}

// abandon reports whether the way to ready ends here. The error is then the
// caller's answer, so the sandbox needs no record.
func (s *supervisor) abandon(err error, reply answer) bool {
	if s.phase == stopping {
		err = cmp.Or(s.failure, s.asked, errAsked)
	}
	if err != nil {
		s.paused = s.spec.Resume != "" // it still is, so its volume must not be flushed
		if s.vm.Err() != nil || errors.Is(err, syscall.ENOSPC) {
			err = diskspace.Explain(err, s.spec.Dirs.Cache, s.spec.Dirs.Data)
		}
		s.stop(nil)
		s.atEnd = append(s.atEnd, func(error) { reply(nil, err) })
	}
	return err != nil
}

func (s *supervisor) announce(now sandbox.State, reply answer) {
	s.record.State = now
	record, err := s.publish()
	if err == nil && s.spec.Resume != "" {
		state.Forget(s.spec.Dirs, s.record.ID)
		err = state.Unpause(s.spec.Dirs, s.record.ID)
	}
	if !s.abandon(err, reply) {
		reply(record, nil)
	}
}

func (s *supervisor) load(watch *control.Stopwatch) error {
	// A guest that has its volume mounted may write to it as soon as it runs.
	if !s.spec.VolumeTime.IsZero() {
		if err := s.resources.Acquired(); err != nil {
			return err
		}
	}
	// Nobody waits for a pool's sandbox. Under KVM, a page that a guest has to wait
	// for may become its private copy, and its first touch of any page costs a fault.
	var hot []sparse.Range
	if s.spec.Warm && !s.spec.Bundle.Config.Platform.Emulated {
		hot = prefetch.ReadMemory(s.ctx, s.spec.Bundle.Memory, s.spec.HotFile)
	}
	if err := s.guest.step(s.ctx, "the VMM did not load the snapshot", s.vm.Connect); err != nil {
		return err
	}
	watch.Lap("load")
	if err := s.guest.renew(s.ctx); err != nil || !s.spec.Warm {
		return err
	}
	_ = s.guest.step(s.ctx, "", func(ctx context.Context) error { return s.exercise(ctx, hot) }) // it only saves time
	defer watch.Lap("warm")
	return s.guest.renew(s.ctx)
}

// exercise runs what a claim and its first command or request will, so that those
// pages are mapped by then.
func (s *supervisor) exercise(ctx context.Context, hot []sparse.Range) error {
	if len(hot) > 0 {
		_ = s.guest.Touch(ctx, hot) // an older agent or kernel cannot
	}
	_, _ = s.guest.Exec(ctx, guest.Command{Argv: []string{"/bin/true"}}) // the image need not have it
	if url := s.spec.Bundle.Config.ReadyURL; url != "" {
		ctx, cancel := context.WithTimeout(ctx, exerciseTimeout)
		defer cancel()
		get := probe.HTTP(s.guest.Client.Dial, url)
		for range exerciseRequests {
			if err := get(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// claimWarm asks the agent first: a guest that died in the pool is no fault of
// this claim, which can go to another sandbox as long as it has taken nothing.
func (s *supervisor) claimWarm(r control.Request, reply answer) {
	if s.phase != warm {
		reply(nil, errors.New("the sandbox is not waiting in a pool"))
		return
	}
	s.record.CachedTag = r.CachedTag
	var taken atomic.Bool
	s.claim(r.Options, &control.Stopwatch{Last: time.Now()}, func() error {
		if err := s.guest.renew(s.ctx); err != nil {
			s.fail(err)
			return err
		}
		taken.Store(true)
		s.resources.Acquire(s.ctx, r.Options)
		return nil
	}, func(result any, err error) {
		if err != nil && !taken.Load() && !errors.Is(err, sandbox.ErrRefused) {
			err = wire.ErrClosed
		}
		reply(result, err)
	})
}

// claim makes the sandbox one user's. It is tried once, since after a failure
// the guest may hold part of that user's files.
func (s *supervisor) claim(o sandbox.StartOptions, watch *control.Stopwatch, first func() error, reply answer) {
	s.enter(claiming)
	if o.OnTTL == sandbox.OnTTLPause && s.abandon(s.canSave(), reply) {
		return
	}
	process := s.spec.Bundle.Config.Process
	process.Env = slices.Concat(process.Env, o.Env)
	var ports []sandbox.Port
	var attached bool
	s.aside(func() (err error) {
		if err = first(); err != nil {
			return err
		}
		watch.Lap("agent")
		if ports, err = s.resources.Attach(s.ctx); err != nil {
			return err
		}
		if attached = true; s.resources.Undelivered() {
			watch.Lap("attach")
		}
		s.claimed <- o.State
		go s.deliver()
		if s.spec.Resume != "" { // the paused sandbox is given up only for one that works
			return s.awaitProvisioned()
		}
		// The hook is the author's, so it runs as the template says, whoever asks.
		if hook := s.spec.Bundle.Config.OnRestore; hook != nil {
			defer watch.Lap("on_restore")
			return s.runHook(hook, process)
		}
		return nil
	}, func(err error) {
		if s.hasState = attached && o.State != ""; s.abandon(err, reply) {
			return
		}
		s.enter(running)
		s.defaults = process
		s.defaults.User, s.defaults.Workdir = cmp.Or(o.User, process.User), wire.Within(process.Workdir, o.Workdir)
		s.record.Ports, s.record.Phases, s.record.Started = append(s.record.Ports, ports...), watch.Phases, time.Now()
		s.options = o
		s.record.Name, s.record.Labels, s.record.Allow, s.record.OnTTL = o.Name, o.Labels, o.Allow, o.OnTTL
		s.expireIn(cmp.Or(s.spec.FirstTTL, o.TTL))
		s.options.TTL = o.TTL
		s.announce(sandbox.StateRunning, reply)
	})
}

// deliver has the guest mount its drives and write its secrets. Every command,
// copy and connection waits for that, so a start need not: the time passes while
// its caller gets to the first command. If it fails, the sandbox does.
func (s *supervisor) deliver() {
	if err := s.resources.Deliver(s.ctx); err != nil {
		s.fail(err)
		return
	}
	close(s.provisioned)
}

func (s *supervisor) awaitProvisioned() error {
	select {
	case <-s.provisioned:
		return nil
	case <-s.ctx.Done():
		return wire.ErrClosed
	}
}

func (s *supervisor) runHook(hook *snapshotfmt.Command, process snapshotfmt.Process) error {
	if err := s.awaitProvisioned(); err != nil {
		return err
	}
	timeout := cmp.Or(hook.Timeout, defaultHookTimeout)
	ctx, cancel := context.WithTimeoutCause(s.ctx, timeout, fmt.Errorf("it did not end within %v", timeout))
	defer cancel()
	var output printable.Tail
	exit, err := s.guest.Exec(ctx, guest.Command{
		Argv: hook.Argv, Env: slices.Concat(process.Env, s.resources.TrustEnv()), User: cmp.Or(hook.User, process.User), Dir: process.Workdir,
		Stdout: &output, Stderr: &output,
	})
	if err = s.vm.Explain(err); err == nil && exit.Code != 0 {
		err = errkind.Mark(fmt.Errorf("exit status %d", exit.Code), errkind.ErrRefused)
	}
	if err != nil {
		return fmt.Errorf("on_restore: %w%s", err, output.Quote("its last output"))
	}
	return nil
}
