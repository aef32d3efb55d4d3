package fleet

import (
	"context"
	"sync"
	"time"
)

// traffic counts the calls under way for each sandbox, and holds new ones back while it moves.
type traffic struct {
	mu    sync.Mutex
	lanes map[string]*lane
}

type lane struct {
	calls int
	// While it is shut, quiet is closed at the end of the last call, and reopened when it opens.
	quiet, reopened chan struct{}
}

// lane is called with the lock.
func (t *traffic) lane(id string) *lane {
	if t.lanes == nil {
		t.lanes = map[string]*lane{}
	}
	if t.lanes[id] == nil {
		t.lanes[id] = &lane{}
	}
	return t.lanes[id]
}

// enter is followed by leave, unless it fails.
func (t *traffic) enter(ctx context.Context, id string) (waited bool, _ error) {
	for ; ; waited = true {
		t.mu.Lock()
		l := t.lane(id)
		reopened := l.reopened
		if reopened == nil {
			l.calls++
		}
		t.mu.Unlock()
		if reopened == nil {
			return waited, nil
		}
		select {
		case <-reopened:
		case <-ctx.Done():
			return true, context.Cause(ctx)
		}
	}
}

// leave calls last if no call is left, before another can enter.
func (t *traffic) leave(id string, last func(id string)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lanes[id]
	if l.calls--; l.calls > 0 {
		return
	}
	if last(id); l.reopened == nil {
		delete(t.lanes, id)
	} else {
		close(l.quiet)
	}
}

// shut returns when the calls under way have ended, or had their time. One caller shuts a lane at a time.
func (t *traffic) shut(ctx context.Context, id string, patience time.Duration) (reopen func()) {
	t.mu.Lock()
	l := t.lane(id)
	quiet := make(chan struct{})
	if l.quiet, l.reopened = quiet, make(chan struct{}); l.calls == 0 {
		close(quiet)
	}
	t.mu.Unlock()
	select {
	case <-quiet:
	case <-time.After(patience):
	case <-ctx.Done():
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		close(l.reopened)
		if l.reopened = nil; l.calls == 0 {
			delete(t.lanes, id)
		}
	}
}
