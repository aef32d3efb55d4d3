package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry"
)

// firstRetry is how soon a failed refresh is tried again. It doubles up to the interval.
const firstRetry = time.Second

// poolSet is a pool for each wanted template.
type poolSet struct {
	Config
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	changed chan struct{} // the cache's wanted list is out of date

	mu    sync.Mutex
	pools map[string]*follower // by canonical reference
}

// follower is a pool and the goroutine that follows its tag.
type follower struct {
	*host.Pool
	ref  registry.Ref
	warm host.Warmth
	stop context.CancelFunc
}

func newPoolSet(config Config) *poolSet {
	s := &poolSet{Config: config, changed: make(chan struct{}, 1), pools: map[string]*follower{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// apply adds, resizes and removes pools to match the list.
func (s *poolSet) apply(wanted *host.Wanted) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	unwanted := maps.Clone(s.pools)
	for _, t := range wanted.Templates {
		ref, err := registry.ParseRef(t.Ref)
		if err != nil {
			return err
		}
		key := ref.String()
		if s.pools[key] == nil {
			pool, err := s.Host.NewPool(key, host.PoolOptions{Size: t.Pool, Lazy: s.Lazy})
			if err != nil {
				return err
			}
			ctx, stop := context.WithCancel(s.ctx)
			s.pools[key] = &follower{Pool: pool, ref: ref, stop: stop}
			s.running.Go(func() { s.follow(ctx, pool) })
		}
		s.pools[key].warm = t.Warm
		s.pools[key].Resize(t.Pool)
		delete(unwanted, key)
	}
	for key, f := range unwanted {
		s.Log.Info(key + ": no longer wanted")
		f.stop()
		delete(s.pools, key)
		s.markChanged()
	}
	return nil
}

// follow refreshes a pool until ctx ends, and then closes it.
func (s *poolSet) follow(ctx context.Context, pool *host.Pool) {
	defer pool.Close()
	retry := backoff.ExponentialBackOff{InitialInterval: firstRetry, Multiplier: 2, MaxInterval: s.Interval}
	for {
		// Nodes that started together should not ask the store together.
		pause := s.Interval - rand.N(s.Interval/10+1)
		if s.refresh(ctx, pool) == nil {
			retry.Reset()
		} else {
			pause = min(pause, retry.NextBackOff())
		}
		if pace.Sleep(ctx, pause) != nil {
			return
		}
	}
}

func (s *poolSet) refresh(ctx context.Context, pool *host.Pool) error {
	before := pool.Status()
	err := pool.Refresh(ctx)
	after := pool.Status()
	if err != nil && ctx.Err() == nil && after.Error != before.Error {
		s.Log.Warn(after.Template, "error", err)
		s.markChanged()
	}
	if after.Digest != before.Digest || after.Lazy != before.Lazy {
		s.Log.Info(fmt.Sprintf("%s: serving %s", after.Template, after.Digest))
		s.markChanged()
	}
	return err
}

// refreshAll refreshes every pool now.
func (s *poolSet) refreshAll(ctx context.Context) error {
	all := s.all()
	errs := make([]error, len(all))
	var refreshing sync.WaitGroup
	for i, f := range all {
		refreshing.Go(func() { errs[i] = s.refresh(ctx, f.Pool) })
	}
	refreshing.Wait()
	return errors.Join(errs...)
}

func (s *poolSet) markChanged() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// keepWanted does for the served versions what `sync` does: it flushes them,
// reads them into the page cache, and keeps them from eviction while no daemon runs.
func (s *poolSet) keepWanted(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		}
		if served, known := s.served(); known {
			if _, err := s.Host.Sync(ctx, served); err != nil && ctx.Err() == nil {
				s.Log.Warn("marking templates as wanted", "error", err)
			}
		}
	}
}

// served lists the whole versions in use. Until every pool has looked for its
// template the list is not known, and using it could evict one that is cached.
func (s *poolSet) served() (wanted *host.Wanted, known bool) {
	wanted = &host.Wanted{}
	for _, f := range s.all() {
		status := f.Status()
		if status.Digest == "" && status.Error == "" {
			return nil, false
		}
		if status.Digest != "" && !status.Lazy {
			ref := f.ref.WithDigest(digest.Digest(status.Digest))
			wanted.Templates = append(wanted.Templates, host.WantedTemplate{Ref: ref.String(), Warm: f.warm})
		}
	}
	return wanted, true
}

// find returns the pool of a template, or nil.
func (s *poolSet) find(ref registry.Ref) *host.Pool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := s.pools[ref.String()]; f != nil {
		return f.Pool
	}
	return nil
}

// all returns the pools in order of their references.
func (s *poolSet) all() (all []follower) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(s.pools)) {
		all = append(all, *s.pools[key])
	}
	return all
}

func (s *poolSet) statuses() []host.PoolStatus {
	statuses := []host.PoolStatus{}
	for _, f := range s.all() {
		statuses = append(statuses, f.Status())
	}
	return statuses
}

func (s *poolSet) close() {
	s.cancel()
	s.running.Wait()
}
