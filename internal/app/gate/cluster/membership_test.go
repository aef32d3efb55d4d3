package cluster_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func TestANodeWritesByTheClockAndNotByItsClaims(t *testing.T) {
	bubble(t, func(t *testing.T, f *clustertest.Fake) {
		var running atomic.Int64
		fatal.Must(cluster.Join(t.Context(), f.Cluster, "n", func(m *cluster.Member) { m.Room.Running = int(running.Load()) }))
		members := view(t, f)
		writesInAnHour := func(each func()) int {
			before := f.Calls()
			for range 3600 {
				each()
				time.Sleep(time.Second)
			}
			return f.Calls() - before
		}
		if idle, busy := writesInAnHour(func() {}), writesInAnHour(func() { running.Add(1) }); idle < 119 || idle > 121 || busy < 359 || busy > 361 {
			t.Errorf("%d writes when idle, and %d when busy", idle, busy)
		}

		f.SetDown(true)
		running.Store(7)
		time.Sleep(time.Hour)
		f.SetDown(false)
		fatal.Must(0, f.Members.Delete(t.Context(), "n", fatal.Must(f.Members.Read(t.Context(), "n")).Revision))
		time.Sleep(cluster.PublishInterval + time.Second)
		if m, ok := members.Get("n"); !ok || m.Room.Running != 7 {
			t.Errorf("after an outage and a deletion, the member is %+v", m)
		}
	})
}

func TestACordonIsPublishedAtOnce(t *testing.T) {
	bubble(t, func(t *testing.T, f *clustertest.Fake) {
		put(f.Machines, "n", cluster.Machine{})
		node, members := fatal.Must(cluster.Join(t.Context(), f.Cluster, "n", func(*cluster.Member) {})), view(t, f)
		<-node.Changes()
		for _, cordoned := range []bool{true, false} {
			put(f.Machines, "n", cluster.Machine{Cordoned: cordoned, Labels: map[string]string{"zone": "a"}})
			<-node.Changes()
			synctest.Wait()
			if m, _ := members.Get("n"); node.Cordoned() != cordoned || m.Draining != cordoned || m.Labels["zone"] != "a" {
				t.Errorf("with cordoned %t, the member is %+v", cordoned, m)
			}
		}
	})
}

// cutOff is one process's way to the leases.
type cutOff struct {
	cluster.Backend[cluster.Lease]
	cut atomic.Bool
}

func (c *cutOff) Swap(ctx context.Context, e cluster.Entry[cluster.Lease]) (cluster.Entry[cluster.Lease], error) {
	if c.cut.Load() {
		<-ctx.Done()
		return e, errkind.ErrTemporary
	}
	return c.Backend.Swap(ctx, e)
}

func TestOneProcessLeadsAtATime(t *testing.T) {
	bubble(t, func(t *testing.T, f *clustertest.Fake) {
		var leader atomic.Int32
		links, stops := map[int32]*cutOff{}, map[int32]context.CancelFunc{}
		for id := int32(1); id <= 3; id++ {
			own := *f.Cluster
			ctx, stop := context.WithCancel(t.Context())
			links[id], stops[id] = &cutOff{Backend: f.Leases}, stop
			own.Leases = links[id]
			t.Cleanup(func() { time.Sleep(time.Minute) })
			go own.Lead(ctx, func(ctx context.Context) {
				if !leader.CompareAndSwap(0, id) {
					t.Errorf("%d leads beside %d", id, leader.Load())
				}
				<-ctx.Done()
				leader.Store(0)
			})
		}
		after := func(what string, d time.Duration, changes bool) int32 {
			t.Helper()
			was := leader.Load()
			time.Sleep(d)
			if now := leader.Load(); now == 0 || (now != was) != changes {
				t.Fatalf("%s: %d led, and now %d", what, was, now)
			}
			return leader.Load()
		}
		time.Sleep(time.Second)
		first := after("in peace", time.Hour, false)
		links[first].cut.Store(true)
		second := after("the leader is cut off", 2*cluster.LeaseDuration, true)
		links[first].cut.Store(false)
		after("it comes back", time.Hour, false)
		time.AfterFunc(time.Millisecond, stops[second])
		after("the leader ends", cluster.LeaseDuration/3, true)
	})
}

func TestKeysReachEveryProcess(t *testing.T) {
	bubble(t, func(t *testing.T, f *clustertest.Fake) {
		ring, mirror := cluster.Keyring{Context: t.Context(), Keys: f.Keys}, tenant.Keys{Dir: t.TempDir()}
		revokedMeanwhile, key := fatal.Must(mirror.Add("old", tenant.DefaultLimits)), fatal.Must(ring.Add("CI", tenant.DefaultLimits))
		fatal.Must(0, cluster.MirrorKeys(t.Context(), f.Cluster, mirror))
		if _, err := mirror.Authenticate(revokedMeanwhile); !errors.Is(err, tenant.ErrUnknown) {
			t.Errorf("a key that the fleet lacks: %v", err)
		}
		if _, err := ring.Add("ci", tenant.DefaultLimits); !errors.Is(err, errkind.ErrConflict) {
			t.Errorf("a second key of one name: %v", err)
		}
		if err := ring.SetLimits("ci", func(l *tenant.Limits) { l.Rate = -1 }); !errors.Is(err, errkind.ErrInvalid) {
			t.Errorf("a negative limit: %v", err)
		}
		fatal.Must(0, ring.SetLimits("ci", func(l *tenant.Limits) { l.Rate = 7 }))
		synctest.Wait()
		if got := fatal.Must(mirror.Authenticate(key)); got.Name != "CI" || got.Limits.Rate != 7 {
			t.Errorf("%+v", got)
		}
		fatal.Must(0, ring.Remove("Ci"))
		synctest.Wait()
		if _, err := mirror.Authenticate(key); !errors.Is(err, tenant.ErrUnknown) || !errors.Is(ring.Remove("ci"), tenant.ErrUnknown) {
			t.Errorf("a revoked key: %v", err)
		}
	})
}
