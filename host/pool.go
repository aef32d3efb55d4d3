package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sbxkit/sbxkit/internal/cache"
	"github.com/sbxkit/sbxkit/internal/platform"
	"github.com/sbxkit/sbxkit/internal/pool"
	"github.com/sbxkit/sbxkit/internal/supervisor"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/vmm"
)

// ErrNotWarm means that no sandbox of the digest waits in the pool.
var ErrNotWarm = pool.ErrEmpty

// PoolOptions describe a Pool.
type PoolOptions struct {
	// Size is how many sandboxes wait.
	Size int
	// Lazy lets a pool whose template is not on the host fill as soon as the hot
	// set has arrived. A later Refresh moves it to the whole files.
	Lazy bool
}

// Pool keeps sandboxes of one template restored and running, so that a claim
// pays only for what makes a sandbox its user's own. A sandbox is handed out
// once and never comes back. Those that wait end with this process.
// A Pool is safe for concurrent use.
type Pool struct {
	host    *Host
	ref     string
	lazy    bool
	members *pool.Pool[*pooled]

	refreshing sync.Mutex
	refreshErr atomic.Pointer[error]
}

// PoolStatus describes a Pool at one moment.
type PoolStatus struct {
	Template string `json:"template"`
	// Digest is the version being served, and Lazy says that its pages come on demand.
	Digest string `json:"digest,omitempty"`
	Lazy   bool   `json:"lazy,omitempty"`
	// Ready says that the pool has been full once. Claims do not undo it.
	Ready bool `json:"ready"`
	Size  int  `json:"size"`
	// Idle sandboxes wait for a claim. Stale counts those that a roll has yet to replace.
	Idle  int `json:"idle"`
	Stale int `json:"stale"`
	// Hits and Misses count claims that found a sandbox waiting, and that did not.
	Hits   int64 `json:"hits"`
	Misses int64 `json:"misses"`
	// Failures counts sandboxes that could not be warmed, or died while they waited.
	Failures int64 `json:"failures"`
	// Error is why the last warming or Refresh failed.
	Error string `json:"error,omitempty"`
}

// NewPool returns a pool for the template that ref names. It is empty until the
// first Refresh. The caller closes it.
func (h *Host) NewPool(ref string, opts PoolOptions) (*Pool, error) {
	if _, err := registry.ParseRef(ref); err != nil {
		return nil, invalid(err)
	}
	logf := func(format string, args ...any) { h.logf("%s: %s", ref, fmt.Sprintf(format, args...)) }
	// Most processors are left to claims, and to the sandboxes in use.
	workers := max(1, runtime.GOMAXPROCS(0)/4)
	return &Pool{host: h, ref: ref, lazy: opts.Lazy, members: pool.New[*pooled](max(0, opts.Size), workers, logf)}, nil
}

// Refresh asks the store what the tag names. If that has changed it pulls the new
// version, warms one sandbox of it, and returns; the others are then replaced one
// by one. Whatever fails, the pool goes on with the version that it had. A new
// pool begins with the cached one, so that a store that is down delays nothing.
func (p *Pool) Refresh(ctx context.Context) error {
	p.refreshing.Lock()
	defer p.refreshing.Unlock()
	if p.isNew() {
		_ = p.rollToCached(ctx) // most often it is just not there
	}
	lease, driver, err := p.host.acquire(ctx, p.ref, PullOptions{Refresh: true, Lazy: p.lazy && p.isNew()})
	if err == nil {
		err = p.members.Roll(ctx, &poolVersion{p, lease, driver})
	}
	if ctx.Err() == nil {
		p.refreshErr.Store(&err)
	}
	return err
}

func (p *Pool) isNew() bool { return p.members.Stats().Version == "" }

func (p *Pool) rollToCached(ctx context.Context) error {
	ref, err := registry.ParseRef(p.ref)
	if err != nil {
		return err
	}
	lease, err := p.host.cache.Acquire(ctx, ref, cache.Options{Offline: true, Keys: p.host.keys})
	if err != nil {
		return err
	}
	driver, err := platform.Match(p.host.dirs, lease.Bundle.Config.Platform, p.host.overrides)
	if err != nil {
		return errors.Join(err, lease.Close())
	}
	return p.members.Roll(ctx, &poolVersion{p, lease, driver})
}

// Claim returns a sandbox that is ready, as Start does. If none waits, it
// restores one directly.
func (p *Pool) Claim(ctx context.Context, opts StartOptions) (*Sandbox, error) {
	opts, err := opts.Bind() // a mistake should not cost a warm sandbox
	if err != nil {
		return nil, err
	}
	s, err := p.claim(ctx, opts, pool.Request[*pooled]{Miss: func(current pool.Version[*pooled]) (*pooled, error) {
		return current.(*poolVersion).restore(ctx, opts)
	}})
	if errors.Is(err, ErrNotWarm) { // before the first Refresh, or after Close
		return p.host.Start(ctx, p.ref, opts)
	}
	return s, err
}

// Resolve returns the digest of the template that Start would restore with these
// options, having applied this Host's keys and pulled what Start would. It is for
// ClaimWarm, when the pool is another process's.
func (h *Host) Resolve(ctx context.Context, ref string, opts PullOptions) (string, error) {
	lease, _, err := h.acquire(ctx, ref, opts)
	if err != nil {
		return "", err
	}
	return lease.Digest, lease.Close()
}

// ClaimWarm takes a waiting sandbox of exactly this digest, or fails with ErrNotWarm.
func (p *Pool) ClaimWarm(ctx context.Context, digest string, opts StartOptions) (*Sandbox, error) {
	opts, err := opts.Bind()
	if err != nil {
		return nil, err
	}
	return p.claim(ctx, opts, pool.Request[*pooled]{Accept: func(id string) bool { return strings.TrimSuffix(id, lazySuffix) == digest }})
}

func (p *Pool) claim(ctx context.Context, opts StartOptions, request pool.Request[*pooled]) (*Sandbox, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	request.Prepare = func(m *pooled) error {
		m.unwatch()
		err := m.claim(ctx, opts)
		if errors.Is(err, ErrStopped) {
			return errors.Join(pool.ErrDead, err)
		}
		return err
	}
	m, err := p.members.Claim(request)
	if err != nil {
		return nil, err
	}
	return m.Sandbox, nil
}

// Resize changes how many sandboxes wait.
func (p *Pool) Resize(size int) { p.members.Resize(max(0, size)) }

// Wait returns when the pool is full of its current version, or with the reason
// why a sandbox could not be warmed.
func (p *Pool) Wait(ctx context.Context) error { return p.members.Wait(ctx) }

// Status describes the pool now.
func (p *Pool) Status() PoolStatus {
	s := p.members.Stats()
	status := PoolStatus{
		Template: p.ref, Ready: s.Filled, Size: s.Size, Idle: s.Idle, Stale: s.Stale,
		Hits: s.Hits, Misses: s.Misses, Failures: s.Failures,
	}
	status.Digest, status.Lazy = strings.CutSuffix(s.Version, lazySuffix)
	if err := cmp.Or(s.Err, *cmp.Or(p.refreshErr.Load(), new(error))); err != nil {
		status.Error = err.Error()
	}
	return status
}

// Close stops the sandboxes that wait. Claimed ones run on.
func (p *Pool) Close() { p.members.Close() }

// lazySuffix makes the whole files another version than the lazy ones.
const lazySuffix = "+lazy"

// poolVersion holds a template in the cache while sandboxes are made of it.
type poolVersion struct {
	pool   *Pool
	lease  *cache.Lease
	driver vmm.Driver
}

func (v *poolVersion) ID() string {
	if v.lease.Lazy {
		return v.lease.Digest + lazySuffix
	}
	return v.lease.Digest
}

func (v *poolVersion) Release() { _ = v.lease.Close() } // it only held locks

func (v *poolVersion) Warm(ctx context.Context) (*pooled, error) {
	s, err := v.pool.host.warm(ctx, v.pool.ref, v.lease, v.driver)
	if err != nil {
		return nil, err
	}
	watch, unwatch := context.WithCancel(context.Background())
	m := &pooled{Sandbox: s, ended: make(chan struct{}), unwatch: unwatch}
	go func() {
		defer close(m.ended)
		if err := s.Wait(watch); err != nil && watch.Err() == nil {
			v.pool.host.logf("%s: %v", v.pool.ref, err)
		}
	}()
	return m, nil
}

// restore makes a sandbox that is ready at once, for a claim that found none waiting.
func (v *poolVersion) restore(ctx context.Context, opts StartOptions) (_ *pooled, err error) {
	spec := v.pool.host.supervisorSpec(v.pool.ref, v.lease, v.driver)
	if spec.Options, err = opts.forSupervisor(); err != nil {
		return nil, err
	}
	inner, err := supervisor.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{inner}
	return &pooled{Sandbox: s}, s.release(opts)
}

// pooled is a sandbox that is watched while it waits.
type pooled struct {
	*Sandbox
	ended   chan struct{}
	unwatch func()
}

func (m *pooled) Ended() <-chan struct{} { return m.ended }

func (m *pooled) Discard() {
	m.unwatch()
	_ = m.Stop(context.Background()) // what it could not remove, the next sweep does
}
