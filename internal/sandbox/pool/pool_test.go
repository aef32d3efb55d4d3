package pool

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

const warmTime = 80 * time.Millisecond

type member struct {
	version string
	ended   chan struct{}
	end     func()
	claims  atomic.Int32
	gaveWay atomic.Bool
}

func (m *member) GaveWay() bool          { return m.gaveWay.Load() }
func (m *member) Ended() <-chan struct{} { return m.ended }
func (m *member) Discard()               { m.end() }

type version struct {
	t                       *testing.T
	id                      string
	broken                  atomic.Bool
	attempts, live, release atomic.Int32
	// room, if set, is how many more members its host can hold.
	room *atomic.Int32
	last atomic.Pointer[member]
}

func (v *version) ID() string { return v.id }
func (v *version) Release()   { v.release.Add(1) }

func (v *version) Warm(context.Context) (*member, error) {
	v.attempts.Add(1)
	room := cmp.Or(v.room, new(atomic.Int32))
	if room.Add(-1) < 0 && v.room != nil {
		room.Add(1)
		return nil, errkind.ErrNoRoom
	}
	time.Sleep(warmTime)
	if v.release.Load() > 0 {
		v.t.Errorf("%s was released while in use", v.id)
	}
	if v.broken.Load() {
		return nil, errors.New("broken")
	}
	m := &member{version: v.id, ended: make(chan struct{})}
	m.end = sync.OnceFunc(func() {
		v.live.Add(-1)
		room.Add(1)
		close(m.ended)
	})
	v.live.Add(1)
	v.last.Store(m)
	return m, nil
}

// withPool runs test, on a fake clock, with a full pool of version "old".
func withPool(t *testing.T, size int, test func(t *testing.T, p *Pool[*member], old *version)) {
	synctest.Test(t, func(t *testing.T) {
		p, old := New[*member](size, 1, logging.New(t.Logf)), &version{t: t, id: "old"}
		if err := errors.Join(p.Roll(t.Context(), old), p.Wait(t.Context())); err != nil {
			t.Fatal(err)
		}
		test(t, p, old)
		p.Close()
		if old.live.Load() != 0 || old.release.Load() != 1 {
			t.Errorf("after Close, %d members live, and the version was released %d times", old.live.Load(), old.release.Load())
		}
	})
}

func use(t *testing.T, p *Pool[*member]) (version string, hit bool) {
	m, err := p.Claim(Request[*member]{
		Prepare: func(m *member) error {
			if hit = true; m.claims.Add(1) > 1 {
				t.Error("a member was claimed twice")
			}
			time.Sleep(5 * time.Millisecond)
			return nil
		},
		Miss: func(v Version[*member]) (*member, error) { return v.Warm(t.Context()) },
	})
	if err != nil {
		t.Errorf("a claim failed: %v", err)
		return "", false
	}
	m.Discard()
	return m.version, hit
}

func TestRollsUnderLoadWithoutAFailedClaim(t *testing.T) {
	withPool(t, 4, func(t *testing.T, p *Pool[*member], old *version) {
		var callers sync.WaitGroup
		for i := range 6 {
			callers.Go(func() {
				for range 30 {
					use(t, p)
					time.Sleep(time.Duration(i) * 20 * time.Millisecond)
				}
			})
		}
		time.Sleep(300 * time.Millisecond)
		next := &version{t: t, id: "new"}
		if err := p.Roll(t.Context(), next); err != nil {
			t.Fatal(err)
		}
		callers.Wait()
		if err := p.Wait(t.Context()); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		if s := p.Stats(); next.live.Load() != 4 || old.live.Load() != 0 || s.Hits+s.Misses != 180 || s.Misses == 0 {
			t.Errorf("%d new and %d old members: %+v", next.live.Load(), old.live.Load(), s)
		}
	})
}

func TestARollNeverShrinksThePoolAndServesTheNewVersionFirst(t *testing.T) {
	withPool(t, 4, func(t *testing.T, p *Pool[*member], _ *version) {
		if err := p.Roll(t.Context(), &version{t: t, id: "new"}); err != nil {
			t.Fatal(err)
		}
		if s := p.Stats(); s.Idle != 4 || s.Stale != 3 {
			t.Errorf("just after the roll: %+v", s)
		}
		if got, hit := use(t, p); got != "new" || !hit {
			t.Errorf("claimed %s, hit %v", got, hit)
		}
	})
}

func TestABrokenVersionLeavesTheOldOneServing(t *testing.T) {
	withPool(t, 1, func(t *testing.T, p *Pool[*member], _ *version) {
		broken := &version{t: t, id: "broken"}
		broken.broken.Store(true)
		if err := p.Roll(t.Context(), broken); err == nil || broken.release.Load() != 1 {
			t.Errorf("error %v, released %d times", err, broken.release.Load())
		}
		for range 3 {
			if got, _ := use(t, p); got != "old" {
				t.Errorf("claimed %s", got)
			}
		}
	})
}

func TestRefillGivesWayToClaimsUntilHalfIsGone(t *testing.T) {
	withPool(t, 4, func(t *testing.T, p *Pool[*member], old *version) {
		use(t, p)
		time.Sleep(headStart / 2)
		use(t, p)
		time.Sleep(headStart / 2)
		if got := old.attempts.Load(); got != 4 {
			t.Errorf("%d refills began during the burst", got-4)
		}
		use(t, p)
		if got := old.attempts.Load(); got != 5 {
			t.Errorf("%d refills began with one member left", got-4)
		}
	})
}

func TestDeadMembersAreReplacedWithBackoff(t *testing.T) {
	withPool(t, 1, func(t *testing.T, p *Pool[*member], old *version) {
		old.broken.Store(true)
		old.last.Load().end()
		time.Sleep(5 * time.Minute)
		if s := p.Stats(); s.Idle != 0 || s.Err == nil || old.attempts.Load() > 12 {
			t.Errorf("%d attempts in 5 minutes: %+v", old.attempts.Load(), s)
		}
		old.broken.Store(false)
		time.Sleep(2 * maxRetryDelay)
		if s := p.Stats(); s.Idle != 1 || s.Err != nil {
			t.Errorf("after the cure: %+v", s)
		}
	})
}

func TestAFailedClaimIsRetriedOnlyForADeadMember(t *testing.T) {
	hookFailed := errors.New("on_restore failed")
	for _, c := range []struct {
		cause, want error
		tries       int
	}{{ErrDead, ErrEmpty, 2}, {hookFailed, hookFailed, 1}} {
		withPool(t, 2, func(t *testing.T, p *Pool[*member], _ *version) {
			tries := 0
			_, err := p.Claim(Request[*member]{Prepare: func(*member) error { tries++; return c.cause }})
			if !errors.Is(err, c.want) || tries != c.tries {
				t.Errorf("%v after %d tries, want %v after %d", err, tries, c.want, c.tries)
			}
		})
	}
}

func TestAClaimForOneVersionGetsNoOther(t *testing.T) {
	withPool(t, 2, func(t *testing.T, p *Pool[*member], _ *version) {
		if _, err := p.Claim(Request[*member]{Accept: func(id string) bool { return id == "new" }}); !errors.Is(err, ErrEmpty) {
			t.Errorf("got %v", err)
		}
	})
}

func TestResizeAndClose(t *testing.T) {
	withPool(t, 3, func(t *testing.T, p *Pool[*member], old *version) {
		p.Resize(0)
		if _, hit := use(t, p); hit || old.live.Load() != 0 {
			t.Errorf("hit %v with %d members, in a pool of none", hit, old.live.Load())
		}
		p.Close()
		late := &version{t: t, id: "late"}
		_, err := p.Claim(Request[*member]{})
		if !errors.Is(err, ErrEmpty) || !errors.Is(p.Roll(t.Context(), late), ErrClosed) || late.live.Load() != 0 {
			t.Errorf("a closed pool gave %v, and kept %d members", err, late.live.Load())
		}
	})
}
