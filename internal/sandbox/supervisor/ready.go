package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	defaultHookTimeout = time.Minute
	lazyHeadStart      = time.Second
)

// restore brings the launched VM to ready, or to warm.
func (s *supervisor) restore(watch *stopwatch) error {
	if s.spec.HotFile != "" {
		go s.prefetch()
	}
	var supplies *supplies
	if !s.spec.Warm {
		supplies = s.gather(s.spec.Options) // while the VMM starts
	}
	if err := s.listen(); err != nil {
		return err
	}
	if _, err := s.publish(func(*Info) {}); err != nil {
		return err
	}
	if err := s.step("the VMM did not load the snapshot", s.machine.Connect); err != nil {
		return err
	}
	watch.lap("load")
	if err := s.renew(); err != nil {
		return err
	}
	if s.spec.Warm {
		return s.warm(watch)
	}
	return s.claim(s.spec.Options, supplies, watch)
}

// prefetch lets a lazily started guest have its first moments alone: through FUSE
// each page is a request, and the guest's own faults would queue behind them.
func (s *supervisor) prefetch() {
	if s.spec.SmallPages && !s.spec.Warm {
		<-s.furnished
		time.Sleep(lazyHeadStart)
	}
	prefetch.Hot(s.spec.Bundle, s.spec.HotFile)
}

// step bounds a wait for the VMM or the guest.
func (s *supervisor) step(problem string, do func(context.Context) error) error {
	late := errors.New(problem + " within " + restoreTimeout.String())
	ctx, cancel := context.WithTimeoutCause(s.ctx, restoreTimeout, late)
	defer cancel()
	err := do(ctx)
	if errors.Is(err, late) {
		return fmt.Errorf("%w%s", late, s.machine.Console().Quote("the console ended with"))
	}
	return err
}

func (s *supervisor) renew() error {
	return s.step("the guest's agent did not answer", func(ctx context.Context) error {
		return s.machine.Explain(s.machine.Guest.Renew(ctx, s.record.ID))
	})
}

// warm runs once what a claim and its first command will run, so that those
// pages are mapped by then.
func (s *supervisor) warm(watch *stopwatch) error {
	_ = s.step("", func(ctx context.Context) error { // the image need not have the program
		_, err := s.machine.Guest.Exec(ctx, guest.Command{Argv: []string{"/bin/true"}})
		return err
	})
	if err := s.renew(); err != nil {
		return err
	}
	watch.lap("warm")
	_, err := s.publish(func(info *Info) { info.State, info.Phases = Warm, watch.Phases })
	return err
}

// claim makes a guest that has just been renewed ready for one user.
func (s *supervisor) claim(o Options, supplies *supplies, watch *stopwatch) error {
	watch.lap("agent")
	request, err := s.attachAll(o, supplies)
	if err != nil {
		return err
	}
	if request != nil {
		watch.lap("attach")
	}
	go s.furnish(request, o.Secrets)
	audit := s.auditLog(o.AuditLog)
	if err := s.machine.ServeNetwork(egress.Config{Policy: o.Network, Audit: audit, Sandbox: s.record.ID}); err != nil {
		return err
	}

	process := s.spec.Bundle.Config.Process
	process.Env = slices.Concat(process.Env, o.Env)
	if hook := s.spec.Bundle.Config.OnRestore; hook != nil {
		// The hook is the author's, so it runs as the template says, whoever asks.
		if err := s.runHook(hook, process); err != nil {
			return err
		}
		watch.lap("on_restore")
	}
	process.User, process.Workdir = cmp.Or(o.User, process.User), within(process.Workdir, o.Workdir)
	_, err = s.publish(func(info *Info) {
		s.defaults = process
		s.expireIn(o.TTL)
		info.State, info.Phases, info.Started, info.CachedTag = Running, watch.Phases, time.Now(), o.CachedTag
	})
	return err
}

func (s *supervisor) runHook(hook *snapshotfmt.Command, process snapshotfmt.Process) error {
	if s.awaitFurnished() != nil {
		return context.Cause(s.ctx)
	}
	timeout := cmp.Or(hook.Timeout, defaultHookTimeout)
	ctx, cancel := context.WithTimeoutCause(s.ctx, timeout, fmt.Errorf("it did not end within %v", timeout))
	defer cancel()
	var output printable.Tail
	exit, err := s.machine.Guest.Exec(ctx, guest.Command{
		Argv: hook.Argv, Env: process.Env, User: cmp.Or(hook.User, process.User), Dir: process.Workdir,
		Stdout: &output, Stderr: &output,
	})
	if err = s.machine.Explain(err); err == nil && exit.Code != 0 {
		err = fmt.Errorf("exit status %d", exit.Code)
	}
	if err != nil {
		return fmt.Errorf("on_restore: %w%s", err, output.Quote("its last output"))
	}
	return nil
}

// expireIn sets the deadline. The caller holds s.mu.
func (s *supervisor) expireIn(ttl time.Duration) {
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.record.Expires = time.Time{}
	if ttl > 0 {
		s.record.Expires = time.Now().Add(ttl)
		s.expiry = time.AfterFunc(ttl, func() { s.stop(fmt.Errorf("its time-to-live of %v ran out", ttl)) })
	}
}

// logf adds to what `sbxpull logs` shows.
func (s *supervisor) logf(format string, args ...any) {
	fmt.Fprintf(s.machine.Console(), "supervisor: "+format+"\n", args...)
}
