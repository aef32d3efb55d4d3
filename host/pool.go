package host

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/pool"
	"github.com/sbxkit/sbxkit/registry"
)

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
	parsed  registry.Ref
	lazy    bool
	members *pool.Pool[*pooled]

	refreshing sync.Mutex
	refreshErr atomic.Pointer[error]
}

// NewPool returns a pool for the template that ref names. It is empty until the
// first Refresh. The caller closes it.
func (h *Host) NewPool(ref string, opts PoolOptions) (*Pool, error) {
	parsed, err := parseRef(ref)
	if err != nil {
		return nil, err
	}
	// Most processors are left to claims, and to the sandboxes in use.
	workers := max(1, runtime.GOMAXPROCS(0)/4)
	return &Pool{host: h, ref: ref, parsed: parsed, lazy: opts.Lazy, members: pool.New[*pooled](max(0, opts.Size), workers, h.log.With("template", ref))}, nil
}

// Refresh asks the store what the tag names. If that has changed it pulls the new
// version, warms one sandbox of it, and returns; the others are then replaced one
// by one. Whatever fails, the pool goes on with the version that it had. A new
// pool begins with the cached one, so that a store that is down delays nothing.
func (p *Pool) Refresh(ctx context.Context) error {
	p.refreshing.Lock()
	defer p.refreshing.Unlock()
	if p.isNew() {
		_ = p.roll(ctx, cache.Options{Offline: true}) // most often it is just not there
	}
	err := p.roll(ctx, cache.Options{Refresh: true, Lazy: p.lazy && p.isNew()})
	if ctx.Err() == nil {
		p.refreshErr.Store(&err)
	}
	return err
}

func (p *Pool) isNew() bool { return p.members.Stats().Version == "" }

// roll moves the host's tag only to a version that has restored, since direct
// starts and the next daemon go by it.
func (p *Pool) roll(ctx context.Context, opts cache.Options) error {
	opts.NoRecord = true
	lease, _, err := p.host.acquire(ctx, p.ref, opts)
	if err != nil {
		return err
	}
	if err := p.members.Roll(ctx, newPoolVersion(p, lease)); err != nil {
		return err
	}
	return p.host.cache.Remember(p.parsed, digest.Digest(lease.Digest))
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
func (h *Host) Resolve(ctx context.Context, ref string, opts StartOptions) (string, error) {
	lease, _, err := h.acquire(ctx, ref, cache.Options{Lazy: opts.Lazy, NoFill: opts.NoFill})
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
	return p.claim(ctx, opts, pool.Request[*pooled]{Accept: func(id string) bool {
		served, _ := splitVersion(id)
		return served == digest
	}})
}

func (p *Pool) claim(ctx context.Context, opts StartOptions, request pool.Request[*pooled]) (*Sandbox, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	request.Prepare = func(m *pooled) error {
		m.unwatch()
		err := m.inner.Claim(ctx, opts, p.cachedTag()) // which stops it if it fails
		if err == nil {
			err = m.release(opts.Ephemeral)
		}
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

// cachedTag is true unless the store answered the last Refresh.
func (p *Pool) cachedTag() bool {
	last := p.refreshErr.Load()
	return p.parsed.Digest == "" && (last == nil || *last != nil)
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
	status.Digest, status.Lazy = splitVersion(s.Version)
	if err := cmp.Or(s.Err, *cmp.Or(p.refreshErr.Load(), new(error))); err != nil {
		status.Error = err.Error()
	}
	return status
}

// Close stops the sandboxes that wait. Claimed ones run on.
func (p *Pool) Close() { p.members.Close() }
