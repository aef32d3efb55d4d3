package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
)

// poolVersion holds a template in the cache while sandboxes are made of it.
type poolVersion struct {
	pool  *Pool
	lease *cache.Lease
	id    string
}

// newPoolVersion names the files as well as the digest, so that a pool rolls from
// lazy files to whole ones, and from damaged ones to those that replaced them.
func newPoolVersion(p *Pool, lease *cache.Lease) *poolVersion {
	files := "lazy"
	if info, err := os.Stat(lease.Bundle.VMState); err == nil && !lease.Lazy {
		files = fmt.Sprint(info.ModTime().UnixNano())
	}
	return &poolVersion{p, lease, lease.Digest + "+" + files}
}

func splitVersion(id string) (digest string, lazy bool) {
	digest, files, _ := strings.Cut(id, "+")
	return digest, files == "lazy"
}

func (v *poolVersion) ID() string { return v.id }

func (v *poolVersion) Release() { _ = v.lease.Close() } // it only held locks

// start takes a lease of its own for each sandbox. That checks the files again,
// and gives the sandbox its own connection to a lazy template's server.
func (v *poolVersion) start(ctx context.Context, spec launch.Spec) (*Sandbox, error) {
	spec.Template = v.pool.ref
	pinned := v.pool.parsed.WithDigest(digest.Digest(v.lease.Digest))
	lease, driver, err := v.pool.host.acquire(ctx, pinned.String(), cache.Options{Lazy: v.lease.Lazy, NoRecord: true})
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	return v.pool.host.restore(ctx, lease, driver, spec)
}

// Warm lets only a version's first sandbox, which shows that it restores, take
// the room of another that waits.
func (v *poolVersion) Warm(ctx context.Context) (*pooled, error) {
	s, err := v.start(ctx, launch.Spec{Warm: true, Refill: v.pool.members.Stats().Version == v.id})
	if err != nil {
		return nil, err
	}
	watch, unwatch := context.WithCancel(context.Background())
	m := &pooled{Sandbox: s, ended: make(chan struct{}), unwatch: unwatch}
	go func() {
		defer close(m.ended)
		if err := s.Wait(watch); errors.Is(err, ErrNoRoom) {
			m.gaveWay.Store(true)
		} else if err != nil && watch.Err() == nil {
			v.pool.host.log.Warn(v.pool.ref, "error", err)
		}
	}()
	return m, nil
}

// restore makes a sandbox that is ready at once, for a claim that found none waiting.
func (v *poolVersion) restore(ctx context.Context, opts StartOptions) (*pooled, error) {
	s, err := v.start(ctx, launch.Spec{Options: opts, CachedTag: v.pool.cachedTag()})
	if err != nil {
		return nil, err
	}
	return &pooled{Sandbox: s}, s.release(opts.Ephemeral)
}

// pooled is a sandbox that is watched while it waits.
type pooled struct {
	*Sandbox
	ended   chan struct{}
	unwatch func()
	gaveWay atomic.Bool
}

func (m *pooled) GaveWay() bool { return m.gaveWay.Load() }

func (m *pooled) Ended() <-chan struct{} { return m.ended }

// Discard keeps the record of one that died for lack of memory, which is news of the host.
func (m *pooled) Discard() {
	m.unwatch()
	if r, err := state.Failure(m.host.dirs, m.ID()); err == nil && r.Cause == sandbox.CauseMemory {
		return
	}
	_ = m.Stop(context.Background()) // what it could not remove, the next sweep does
}
