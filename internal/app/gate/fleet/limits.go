package fleet

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// tally estimates what a tenant runs: what the nodes last said, and what this Front has
// started since. It knows of no end, so the nodes are asked before anyone is refused.
type tally struct {
	// reserving is held by one create at a time, and mu never while nodes are asked.
	reserving, mu sync.Mutex
	use           cluster.Use
	counted       time.Time
	starting      int
	// placed has when each node was last given one. Until then it may not have published it.
	placed map[string]time.Time
}

// reserve is followed by settle: with the node and the memory of the new sandbox, or with neither.
func (f *Front) reserve(ctx context.Context, t *tenant.Tenant) (settle func(node string, memory int64), _ error) {
	found, _ := f.tallies.LoadOrStore(t.ID, &tally{placed: map[string]time.Time{}})
	y := found.(*tally)
	y.reserving.Lock()
	defer y.reserving.Unlock()
	y.mu.Lock()
	defer y.mu.Unlock()
	if published := f.members.Use(t.ID); time.Since(y.counted) > cluster.RenewInterval {
		y.use, y.counted = published, time.Now()
	} else {
		y.use.Running, y.use.Memory = max(y.use.Running, published.Running), max(y.use.Memory, published.Memory)
	}
	if y.check(t.Limits) != nil {
		// Creates under way settle meanwhile, or they would count both here and on their nodes.
		placed := maps.Clone(y.placed)
		y.mu.Unlock()
		use := f.count(ctx, t.ID, placed)
		y.mu.Lock()
		y.use, y.counted = use, time.Now()
	}
	if err := y.check(t.Limits); err != nil {
		return nil, err
	}
	y.starting++
	return func(node string, memory int64) {
		y.mu.Lock()
		defer y.mu.Unlock()
		if y.starting--; node != "" {
			y.use.Running, y.use.Memory, y.placed[node] = y.use.Running+1, y.use.Memory+memory, time.Now()
		}
	}, nil
}

func (y *tally) check(limits tenant.Limits) error {
	switch running := y.use.Running + y.starting; {
	case running >= limits.Sandboxes:
		return api.Errorf(http.StatusTooManyRequests, "this key runs %d sandboxes, and its limit is %d: kill or pause some", running, limits.Sandboxes)
	case y.use.Memory >= limits.Memory:
		return api.Errorf(http.StatusTooManyRequests, "this key's sandboxes have %s of memory, and its limit is %s: kill or pause some", units.FormatSize(y.use.Memory), units.FormatSize(limits.Memory))
	}
	return nil
}

func (f *Front) count(ctx context.Context, id string, placed map[string]time.Time) (use cluster.Use) {
	nodes := slices.DeleteFunc(f.heard(), func(m *cluster.Member) bool {
		return m.Uses[id].Running == 0 && time.Since(placed[m.Name]) > cluster.SilentAfter
	})
	for _, box := range f.askEach(ctx, nodes, askHeld, question{Tenant: id}) {
		if !box.Paused {
			use.Running, use.Memory = use.Running+1, use.Memory+box.Machine.Memory
		}
	}
	return use
}
