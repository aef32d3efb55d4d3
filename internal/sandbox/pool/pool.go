// Package pool keeps members of the newest working version warm, and hands each
// out once. It knows nothing of sandboxes, so that its timing can be tested.
package pool

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

var (
	// ErrClosed means that the pool has been closed.
	ErrClosed = errors.New("the pool is closed")
	// ErrEmpty means that no member waits, and none could be made for the claim.
	ErrEmpty = errkind.ErrNotWarm
	// ErrDead means that a member had ended before it was claimed.
	ErrDead = errors.New("it ended while it waited")
)

// Member is one warm thing.
type Member interface {
	// Ended is closed when the member has died or been discarded.
	Ended() <-chan struct{}
	// GaveWay reports whether it ended because its room was needed.
	GaveWay() bool
	// Discard ends the member.
	Discard()
}

// Version makes members.
type Version[M Member] interface {
	ID() string
	Warm(ctx context.Context) (M, error)
	// Release is called once, when no more members will be made.
	Release()
}

// Stats describes a pool at one moment.
type Stats struct {
	Version string
	// Idle members wait for a claim. Stale counts those of an older version.
	Size, Idle, Stale int
	// Filled says that the pool has a version and has once been as full as
	// its size or its host allows.
	Filled bool
	// Hits and Misses count claims that found a member waiting, and that did not.
	Hits, Misses int64
	// Failures counts members that could not be made, or died while idle.
	Failures int64
	// Err is why the last member could not be made, while one is still needed.
	Err error
}

// Pool is safe for concurrent use.
type Pool[M Member] struct {
	log     *slog.Logger
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	changed chan struct{} // closed and replaced on every change
	closed  bool
	current *generation[M]
	idle    []*waiting[M] // oldest first
	warming int
	claims  int       // in progress
	calmAt  time.Time // when the last claim's caller has had its head start
	retry   backoff.ExponentialBackOff
	retryAt time.Time
	roomAt  time.Time // when to ask again for room
	stats   Stats
}

// generation counts a version's users, so that it is released after the last.
type generation[M Member] struct {
	Version[M]
	users int
}

type waiting[M Member] struct {
	member  M
	version string
	taken   chan struct{}
}

// New returns an empty pool, which fills once Roll has given it a version. Up
// to workers members are made at once.
func New[M Member](size, workers int, log *slog.Logger) *Pool[M] {
	ctx, cancel := context.WithCancel(context.Background())
	p := &Pool[M]{log: log, cancel: cancel, changed: make(chan struct{}), stats: Stats{Size: size}}
	for range workers {
		p.running.Go(func() { p.refill(ctx) })
	}
	return p
}

// Roll makes v the pool's version, once it has made one member of it. Until
// then, and if that fails, the old version goes on serving. Older members are
// then replaced one by one. The pool releases v in every case.
func (p *Pool[M]) Roll(ctx context.Context, v Version[M]) error {
	if p.Stats().Version == v.ID() {
		v.Release()
		return nil
	}
	first, err := v.Warm(ctx)
	if err != nil {
		v.Release()
		if !errors.Is(err, errkind.ErrNoRoom) {
			p.update(func() { p.stats.Failures++ })
		}
		return fmt.Errorf("warming %s: %w", v.ID(), err)
	}
	old := &generation[M]{v, 1}
	p.update(func() {
		if err = ErrClosed; !p.closed {
			p.current, old, err = old, p.current, nil
			p.stats.Version, p.stats.Err, p.retryAt = v.ID(), nil, time.Time{}
		}
		p.admit(first, v.ID())
	})
	p.drop(old)
	return err
}

// Request is one claim.
type Request[M Member] struct {
	// Accept, if set, limits the versions that will do.
	Accept func(id string) bool
	// Prepare readies a waiting member for the caller. If it fails the member is
	// discarded, and if its error wraps ErrDead another is tried.
	Prepare func(M) error
	// Miss, if set, makes a member of the current version when none waits.
	Miss func(Version[M]) (M, error)
}

// Claim hands out a member, of the current version if there is one.
func (p *Pool[M]) Claim(r Request[M]) (none M, _ error) {
	p.update(func() { p.claims++ })
	defer p.update(func() { p.claims, p.calmAt = p.claims-1, time.Now().Add(headStart) })
	for {
		member, from, err := p.take(r)
		if err != nil {
			return none, err
		}
		if from != nil {
			defer p.drop(from)
			return r.Miss(from.Version)
		}
		if err = r.Prepare(member); err == nil {
			return member, nil
		}
		member.Discard()
		if !errors.Is(err, ErrDead) {
			return none, err
		}
		p.update(func() { p.stats.Failures++ })
	}
}

// take returns a waiting member, or else the version to make one of.
func (p *Pool[M]) take(r Request[M]) (member M, from *generation[M], err error) {
	accepted := func(w *waiting[M]) bool { return r.Accept == nil || r.Accept(w.version) }
	p.update(func() {
		i := slices.IndexFunc(p.idle, func(w *waiting[M]) bool { return p.isCurrent(w) && accepted(w) })
		if i < 0 {
			i = slices.IndexFunc(p.idle, accepted)
		}
		if i >= 0 {
			member = p.remove(i)
			p.stats.Hits++
			return
		}
		p.stats.Misses++
		if p.current == nil || r.Miss == nil {
			err = ErrEmpty
			return
		}
		from = p.current
		from.users++
	})
	return member, from, err
}

// Resize changes how many members wait.
func (p *Pool[M]) Resize(size int) {
	p.update(func() {
		p.stats.Size = size
		p.trim()
	})
}

// Stats describes the pool now.
func (p *Pool[M]) Stats() Stats {
	stats, _ := p.watch()
	return stats
}

func (p *Pool[M]) watch() (Stats, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	if stats.Idle, stats.Stale = len(p.idle), len(p.idle)-p.fresh(); p.closed {
		stats.Err = ErrClosed
	}
	return stats, p.changed
}

// Wait returns when the pool is full of its current version, or a member could
// not be made.
func (p *Pool[M]) Wait(ctx context.Context) error {
	for {
		stats, changed := p.watch()
		if stats.Err != nil || stats.Version != "" && stats.Idle-stats.Stale >= stats.Size {
			return stats.Err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Close discards every waiting member. Claimed ones are their callers'.
func (p *Pool[M]) Close() {
	var last *generation[M]
	p.update(func() {
		p.closed, last, p.current = true, p.current, nil
		p.trim()
	})
	p.cancel()
	p.running.Wait()
	p.drop(last)
}

func (p *Pool[M]) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	if p.current != nil && len(p.idle) >= p.stats.Size {
		p.stats.Filled = true
		if p.fresh() >= p.stats.Size {
			p.stats.Err = nil
		}
	}
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *Pool[M]) drop(g *generation[M]) {
	if g == nil {
		return
	}
	p.mu.Lock()
	g.users--
	last := g.users == 0
	p.mu.Unlock()
	if last {
		g.Release()
	}
}
