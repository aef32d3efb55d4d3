package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/room"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
	"github.com/sbxkit/sbxkit/sandbox"
)

// stopGrace is the part of the flush's time that a program gets after its stop signal.
const stopGrace = 10 * time.Second

const pauseRetry = 30 * time.Second

// errAsked is the end of a sandbox that did not fail.
var errAsked = errors.New("the sandbox was stopped")

// expireIn sets the deadline.
func (s *supervisor) expireIn(ttl time.Duration) {
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.record.Expires, s.options.TTL = time.Time{}, ttl
	if ttl > 0 {
		s.record.Expires = time.Now().Add(ttl)
		s.expireAfter(ttl)
	}
}

func (s *supervisor) expireAfter(wait time.Duration) {
	deadline := s.record.Expires
	s.expiry = time.AfterFunc(wait, func() { s.post(func() { s.expire(deadline) }) })
}

// expire does nothing if the deadline has been moved since. A pause that the host
// cannot write is tried again, with the guest's network closed meanwhile; one that the guest prevents becomes a stop.
func (s *supervisor) expire(deadline time.Time) {
	over := fmt.Errorf("its time-to-live of %v ran out", s.options.TTL)
	switch {
	case s.phase == stopping || !deadline.Equal(s.record.Expires):
	case s.record.OnTTL != sandbox.OnTTLPause:
		s.stop(ending{over, sandbox.CauseTTL})
	case s.phase == saving:
		s.queued = append(s.queued, func() { s.expire(deadline) })
	default:
		s.save(control.Save{Pause: true}, func() error { return nil }, func(_ any, err error) {
			if errors.Is(err, errUncooperative) || errors.Is(err, sandbox.ErrRefused) {
				s.stop(ending{fmt.Errorf("%w, and it could not be paused: %w", over, err), sandbox.CauseTTL})
			} else if err != nil && s.phase != stopping && deadline.Equal(s.record.Expires) {
				s.resources.Log.Warn(fmt.Sprintf("%v, and pausing it will be tried again in %v", over, pauseRetry), "error", err)
				s.overdue = s.resources.Network.SetPolicy(policy.Policy{}) == nil
				s.expireAfter(pauseRetry)
			}
		})
	}
}

// followGuest stops the sandbox when its agent can no longer be reached.
func (s *supervisor) followGuest() {
	err := s.diagnose(s.vm.Explain(s.vm.Wait()))
	// A page that cannot be read kills the VMM; the reason for that comes separately.
	if pace.Sleep(s.ctx, 50*time.Millisecond) == nil {
		s.fail(err)
	}
}

// fail is stop for other goroutines.
func (s *supervisor) fail(failure error) { s.post(func() { s.stop(failure) }) }

// stop begins the end. Its deadline is set first, so that nothing that a guest
// does, or leaves undone, keeps its VMM alive.
func (s *supervisor) stop(failure error) {
	if s.phase == stopping {
		return
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), control.FlushTimeout,
		fmt.Errorf("the guest did not answer within %v", control.FlushTimeout))
	s.enter(stopping)
	s.failure = failure
	s.cancel()
	flushQueue(&s.queued)
	flushQueue(&s.held)
	flushed := make(chan error, 1)
	go func() {
		s.asides.Wait()
		s.post(func() { s.flush(ctx, flushed) })
	}()
	go func() {
		defer cancel()
		var unflushed error
		select {
		case unflushed = <-flushed:
		case <-ctx.Done():
			unflushed = context.Cause(ctx)
		}
		err := s.vm.Close()
		s.post(func() { s.finish(unflushed, err) })
	}()
}

// flush gives the recipe's start command its stop signal, and puts the state
// volume in order. Most sandboxes have neither, and are just killed.
func (s *supervisor) flush(ctx context.Context, done chan<- error) {
	config := s.spec.Bundle.Config
	var signal syscall.Signal
	if s.record.State == sandbox.StateRunning && slices.Contains(config.Agent.Capabilities, wire.CapFlushSignal) {
		signal, _ = guest.ParseSignal(config.Process.StopSignal) // most images have none
	}
	if !s.hasState && signal == 0 || s.paused || s.vm.Err() != nil {
		done <- nil
		return
	}
	if errors.Is(s.failure, errFilling) { // it would go on writing meanwhile
		done <- errFilling
		return
	}
	go func() { done <- s.guest.Flush(ctx, signal, stopGrace) }()
}

// finish follows the end of the VMM. The record goes last, so that a sandbox is
// listed for as long as it runs.
func (s *supervisor) finish(unflushed, err error) {
	s.resources.Close()
	if s.failure != nil && s.record.State != sandbox.StateStarting && !s.paused {
		s.record.Cause, s.record.Reason = causeOf(s.failure), s.mask(s.failure.Error())
	}
	if unflushed != nil && s.hasState {
		err = errors.Join(fmt.Errorf("the sandbox was stopped, but its state volume may lack the last writes: %w", unflushed), err)
		// A time-to-live or a signal has no caller to tell. The guest's own words may hold a secret.
		s.record.Cause = cmp.Or(s.record.Cause, sandbox.CauseError)
		s.record.Reason = strings.TrimPrefix(s.record.Reason+"; its state volume was not flushed, and may lack the last writes", "; ")
	}
	var console printable.Tail // masked whole, since the cut could fall inside a secret
	fmt.Fprint(&console, s.mask(s.vm.Console().String()))
	s.record.Console = console.Lines(consoleLines)
	if s.counted {
		room.Leave(s.spec.Dirs, s.record.ID)
	}
	err = errors.Join(err, s.record.End(s.spec.Dirs))
	s.enter(ended)
	for _, tell := range s.atEnd {
		tell(err)
	}
}
