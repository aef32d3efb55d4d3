package pool

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

const (
	// headStart keeps the processor free after a claim, for the caller's first
	// command and for the next claim of a burst.
	headStart = 100 * time.Millisecond

	minRetryDelay = time.Second
	maxRetryDelay = time.Minute
	// roomDelay is short, since a refusal costs no restore.
	roomDelay = time.Second
)

// postpone spaces attempts out while members fail, or die young. It needs p.mu.
func (p *Pool[M]) postpone() {
	if time.Since(p.retryAt) > maxRetryDelay {
		p.retry = backoff.ExponentialBackOff{InitialInterval: minRetryDelay, Multiplier: 2, MaxInterval: maxRetryDelay}
	}
	p.retryAt = time.Now().Add(p.retry.NextBackOff())
}

func (p *Pool[M]) refill(ctx context.Context) {
	for ctx.Err() == nil {
		from, pause, changed := p.nextRefill()
		if from != nil {
			p.warmOne(ctx, from)
			continue
		}
		select {
		case <-pause:
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// nextRefill returns the version to make a member of, or else what to wait for.
// Making a member gives way to claims until half of the pool is gone; after
// that, it would only turn later claims into misses.
func (p *Pool[M]) nextRefill() (from *generation[M], pause <-chan time.Time, changed <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil || p.fresh()+p.warming >= p.stats.Size {
		return nil, nil, p.changed
	}
	wait := max(time.Until(p.retryAt), time.Until(p.roomAt))
	if low := p.stats.Size > 1 && 2*len(p.idle) < p.stats.Size; !low {
		if p.claims > 0 {
			return nil, nil, p.changed
		}
		wait = max(wait, time.Until(p.calmAt))
	}
	if wait > 0 {
		return nil, time.After(wait), p.changed
	}
	p.warming++
	p.current.users++
	return p.current, nil, nil
}

func (p *Pool[M]) warmOne(ctx context.Context, from *generation[M]) {
	defer p.drop(from)
	member, err := from.Warm(ctx)
	if errors.Is(err, errkind.ErrNoRoom) {
		p.awaitRoom(err)
		return
	}
	if err != nil && ctx.Err() == nil {
		p.log.Warn("warming a sandbox", "error", err)
	}
	p.update(func() {
		p.warming--
		if p.stats.Err = err; err == nil {
			p.admit(member, from.ID())
		} else {
			p.stats.Failures++
			p.postpone()
		}
	})
}

// awaitRoom is for a member that the host had no room for, which is no failure.
// During a roll, an older member goes before its replacement comes.
func (p *Pool[M]) awaitRoom(refusal error) {
	discard := func() {}
	p.update(func() {
		if i := p.firstStale(); i >= 0 {
			discard = p.remove(i).Discard
			return
		}
		if !errors.Is(p.stats.Err, errkind.ErrNoRoom) {
			p.log.Info("the pool stays short of its size", "error", refusal)
		}
		p.stats.Err, p.stats.Filled, p.roomAt = refusal, true, time.Now().Add(roomDelay)
	})
	discard()
	p.update(func() { p.warming-- })
}

// The methods below need p.mu.

func (p *Pool[M]) admit(member M, version string) {
	if p.closed {
		member.Discard() // here, since Close may have stopped waiting
		return
	}
	w := &waiting[M]{member: member, version: version, taken: make(chan struct{})}
	p.idle = append(p.idle, w)
	p.running.Go(func() {
		select {
		case <-w.taken:
		case <-member.Ended():
			p.update(func() { p.bury(w) })
		}
	})
	p.trim()
}

func (p *Pool[M]) bury(w *waiting[M]) {
	if i := slices.Index(p.idle, w); i >= 0 {
		p.running.Go(p.remove(i).Discard)
		if !w.member.GaveWay() {
			p.log.Info("a warm sandbox ended while it waited, and will be replaced")
			p.stats.Failures++
			p.postpone()
		} else if time.Now().After(p.retryAt) {
			p.postpone() // so that short starts do not each cost a member; a burst counts once
		}
	}
}

// trim discards the members that there is no room for, older versions first.
func (p *Pool[M]) trim() {
	for len(p.idle) > p.stats.Size || p.closed && len(p.idle) > 0 {
		p.running.Go(p.remove(max(0, p.firstStale())).Discard)
	}
}

func (p *Pool[M]) firstStale() int {
	return slices.IndexFunc(p.idle, func(w *waiting[M]) bool { return !p.isCurrent(w) })
}

func (p *Pool[M]) remove(i int) M {
	w := p.idle[i]
	p.idle = slices.Delete(p.idle, i, i+1)
	close(w.taken)
	return w.member
}

func (p *Pool[M]) isCurrent(w *waiting[M]) bool { return w.version == p.stats.Version }

func (p *Pool[M]) fresh() (n int) {
	for _, w := range p.idle {
		if p.isCurrent(w) {
			n++
		}
	}
	return n
}
