package rollout

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/registry"
)

// Pools are a node's pools of the templates that it is assigned. They are safe for concurrent use.
type Pools struct {
	host       *host.Host
	membership *cluster.Membership
	stop       context.CancelFunc
	running    sync.WaitGroup
	changed    cluster.Signal // the cache's list of wanted templates is out of date

	mu     sync.Mutex
	tracks map[string]*track
}

// Follow keeps the pools, and adds a report on each to what the member publishes,
// until they are closed. h has the keys that the operator's templates must be signed with.
func Follow(ctx context.Context, membership *cluster.Membership, h *host.Host) (*Pools, error) {
	p := &Pools{host: h, membership: membership, changed: cluster.NewSignal(), tracks: map[string]*track{}}
	ctx, p.stop = context.WithCancel(ctx)
	assignments, err := cluster.WatchOne(ctx, membership.Assignments, membership.Name)
	if err != nil {
		p.stop()
		return nil, err
	}
	assigned := cluster.NewSignal()
	assignments.Notify(assigned)
	membership.Describe(func(m *cluster.Member) { m.Templates = p.reports() })
	p.each(ctx, assigned, func() {
		// One that was deleted is about to be written again.
		if assignment, ok := assignments.Get(membership.Name); ok {
			p.apply(ctx, assignment.Value.Templates)
		}
	})
	p.each(ctx, p.changed, func() { p.keepCached(ctx) })
	return p, nil
}

func (p *Pools) each(ctx context.Context, signal cluster.Signal, do func()) {
	p.running.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-signal:
				do()
			}
		}
	})
}

func (p *Pools) apply(ctx context.Context, assigned map[string]cluster.Assigned) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name, t := range p.tracks {
		if _, wanted := assigned[name]; !wanted {
			p.membership.Log.Info(name + ": no longer wanted")
			t.stop()
			delete(p.tracks, name)
			p.tell()
		}
	}
	for name, want := range assigned {
		if t := p.tracks[name]; t != nil {
			t.assign(want)
			continue
		}
		t := &track{pools: p, name: name, want: want, interrupt: func() {}}
		var tracking context.Context
		tracking, t.stop = context.WithCancel(ctx)
		p.tracks[name] = t
		p.running.Go(func() { t.run(tracking) })
	}
}

// tell is called when what is served, or why not, has changed.
func (p *Pools) tell() {
	p.changed.Raise()
	p.membership.PublishSoon()
}

// keepCached flushes the served versions, reads them into the page cache, and keeps
// them from eviction while no node runs.
func (p *Pools) keepCached(ctx context.Context) {
	wanted := &host.Wanted{}
	p.mu.Lock()
	for _, t := range p.tracks {
		if t.pool != nil {
			ref, _ := registry.ParseRef(t.report.Version) // it has restored
			variant := ref.WithDigest(digest.Digest(t.pool.Status().Digest))
			wanted.Templates = append(wanted.Templates, host.WantedTemplate{Ref: variant.String(), Warm: host.Warmth(t.want.Warm)})
		} else if t.report.Failed == "" {
			p.mu.Unlock()
			return // it may be cached, and a list without it could evict it
		}
	}
	p.mu.Unlock()
	if _, err := p.host.Sync(ctx, wanted); err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		p.membership.Log.Warn("marking templates as wanted", "error", err)
	}
}

func (p *Pools) reports() map[string]cluster.Report {
	p.mu.Lock()
	defer p.mu.Unlock()
	reports := make(map[string]cluster.Report, len(p.tracks))
	for name, t := range p.tracks {
		report := t.report
		if t.pool != nil {
			report.Idle = t.pool.Status().Idle
		}
		reports[name] = report
	}
	return reports
}

// Shared returns the version that serves under a template's name.
func (p *Pools) Shared(name string) (ref string, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t := p.tracks[name]; t != nil && t.pool != nil {
		return t.report.Version, true
	}
	return "", false
}

// Find returns the pool of a version that Shared gave, or nil if it has just been replaced.
func (p *Pools) Find(ref registry.Ref) (best *host.Pool) {
	version := ref.String()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.tracks {
		if t.report.Version == version && (best == nil || t.pool.Status().Idle > best.Status().Idle) {
			best = t.pool
		}
	}
	return best
}

// Statuses describes the pools, under their templates' names.
func (p *Pools) Statuses() (all []host.PoolStatus) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(p.tracks)) {
		if pool := p.tracks[name].pool; pool != nil {
			status := pool.Status()
			status.Template = name
			all = append(all, status)
		}
	}
	return all
}

// Close stops the sandboxes that wait.
func (p *Pools) Close() {
	p.stop()
	p.running.Wait()
}
