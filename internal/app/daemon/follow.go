package daemon

import (
	"cmp"
	"context"
	"sync"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/registry"
)

// Pools are a daemon's pools, for a program that serves them in its own way.
type Pools struct {
	set       *poolSet
	following sync.WaitGroup
}

// Follow keeps the pools that config.Wanted lists, until they are closed.
func Follow(config Config) (*Pools, error) {
	config.Interval = cmp.Or(config.Interval, DefaultInterval)
	d := &daemon{Config: config, pools: newPoolSet(config)}
	if err := d.reload(); err != nil {
		d.pools.close()
		return nil, err
	}
	p := &Pools{set: d.pools}
	for _, loop := range []func(context.Context){d.pools.keepWanted, d.reloadLoop} {
		p.following.Go(func() { loop(d.pools.ctx) })
	}
	return p, nil
}

// Find returns the pool of a template, or nil.
func (p *Pools) Find(ref registry.Ref) *host.Pool { return p.set.find(ref) }

// Refs lists the templates, in order.
func (p *Pools) Refs() (refs []registry.Ref) {
	for _, f := range p.set.all() {
		refs = append(refs, f.ref)
	}
	return refs
}

// Statuses describes the pools.
func (p *Pools) Statuses() []host.PoolStatus { return p.set.statuses() }

// Close stops the sandboxes that wait.
func (p *Pools) Close() {
	p.set.cancel()
	p.following.Wait()
	p.set.close()
}
