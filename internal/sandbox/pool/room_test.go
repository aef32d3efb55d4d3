package pool

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

// onSmallHost runs test with a pool of 4 on a host that holds 2.
func onSmallHost(t *testing.T, test func(t *testing.T, p *Pool[*member], v *version)) {
	synctest.Test(t, func(t *testing.T) {
		p, v := New[*member](4, 1, logging.New(t.Logf)), &version{t: t, id: "old", room: new(atomic.Int32)}
		defer p.Close()
		v.room.Store(2)
		if err := errors.Join(p.Roll(t.Context(), v), p.Wait(t.Context())); !errors.Is(err, errkind.ErrNoRoom) {
			t.Fatalf("waiting for a pool that cannot be full: %v", err)
		}
		test(t, p, v)
		if s := p.Stats(); s.Failures != 0 || !s.Filled {
			t.Errorf("a lack of room is a failure, or keeps the pool from being ready: %+v", s)
		}
	})
}

func TestFillsSoonAfterRoomIsMade(t *testing.T) {
	onSmallHost(t, func(t *testing.T, p *Pool[*member], v *version) {
		time.Sleep(time.Hour)
		if idle, tries := p.Stats().Idle, v.attempts.Load(); idle != 2 || tries > 3610 {
			t.Errorf("%d wait, after %d tries in an hour", idle, tries)
		}
		v.room.Add(2)
		time.Sleep(2 * time.Second)
		if s := p.Stats(); s.Idle != 4 || s.Err != nil {
			t.Errorf("with room: %+v", s)
		}
	})
}

func TestShortStartsDoNotMakeAPoolThrash(t *testing.T) {
	onSmallHost(t, func(t *testing.T, _ *Pool[*member], v *version) {
		lost := 0
		for range 600 { // each needs the pool's last place, for a moment
			if m := v.last.Load(); !m.gaveWay.Swap(true) {
				m.end()
				lost++
			}
			time.Sleep(time.Second)
		}
		if lost < 2 || lost > 20 {
			t.Errorf("600 starts in ten minutes cost %d warm members", lost)
		}
	})
}

func TestRollsOnAFullHost(t *testing.T) {
	onSmallHost(t, func(t *testing.T, p *Pool[*member], old *version) {
		next := &version{t: t, id: "new", room: old.room}
		if err := p.Roll(t.Context(), &version{t: t, id: "new", room: old.room}); !errors.Is(err, errkind.ErrNoRoom) {
			t.Fatal(err)
		}
		old.room.Add(1)
		if err := p.Roll(t.Context(), next); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if s := p.Stats(); s.Idle != 3 || s.Stale != 0 {
			t.Errorf("after the roll: %+v", s)
		}
	})
}

func TestFillsSoonAfterABurstTookItsRoom(t *testing.T) {
	withPool(t, 10, func(t *testing.T, p *Pool[*member], _ *version) {
		p.mu.Lock()
		for _, w := range p.idle {
			w.member.gaveWay.Store(true)
			w.member.end()
		}
		p.mu.Unlock()
		time.Sleep(3 * time.Second)
		if s := p.Stats(); s.Idle != 10 {
			t.Errorf("%+v", s)
		}
	})
}
