package supervisor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/sandbox"
)

// errAsked is the end of a sandbox that did not fail.
var errAsked = errors.New("the sandbox was stopped")

// expireIn sets the deadline.
func (s *supervisor) expireIn(ttl time.Duration) {
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.record.Expires = time.Time{}
	if ttl > 0 {
		s.record.Expires = time.Now().Add(ttl)
		s.expiry = time.AfterFunc(ttl, func() { s.fail(fmt.Errorf("its time-to-live of %v ran out", ttl)) })
	}
}

// followGuest stops the sandbox when its agent can no longer be reached.
func (s *supervisor) followGuest() {
	err := s.vm.Explain(s.vm.Wait())
	// A page that cannot be read kills the VMM; the reason for that comes separately.
	select {
	case <-s.ctx.Done():
	case <-time.After(50 * time.Millisecond):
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
	flushed := make(chan error, 1)
	go func() {
		s.asides.Wait()
		s.post(func() { go func(needed bool) { flushed <- s.flush(ctx, needed) }(s.hasState) })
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

func (s *supervisor) flush(ctx context.Context, needed bool) error {
	if !needed || s.vm.Err() != nil {
		return nil
	}
	return s.guest.Flush(ctx, 0, 0)
}

// finish follows the end of the VMM. The record goes last, so that a sandbox is
// listed for as long as it runs.
func (s *supervisor) finish(unflushed, err error) {
	s.resources.Close()
	if s.failure != nil && s.record.State != sandbox.StateStarting {
		s.record.Reason = s.mask(s.failure.Error())
	}
	if unflushed != nil && s.hasState {
		err = errors.Join(fmt.Errorf("the sandbox was stopped, but its state volume may lack the last writes: %w", unflushed), err)
		// A time-to-live or a signal has no caller to tell. The guest's own words may hold a secret.
		s.record.Reason = strings.TrimPrefix(s.record.Reason+"; its state volume was not flushed, and may lack the last writes", "; ")
	}
	err = errors.Join(err, s.record.End(s.spec.Dirs))
	s.enter(ended)
	for _, tell := range s.atEnd {
		tell(err)
	}
}
