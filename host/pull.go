package host

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Template is a template that is whole on this host.
type Template struct {
	Ref    string `json:"ref"`
	Digest string `json:"digest"`
	// Cached says that it was whole already.
	Cached bool `json:"cached"`
	// Previous is the digest that the tag named on this host before, if the tag has moved.
	Previous string `json:"previous,omitempty"`
	// Stale says that the store could not be reached, so this is what the tag
	// named when it last could.
	Stale bool `json:"stale,omitempty"`
	// Downloaded is in bytes.
	Downloaded int64               `json:"downloaded"`
	Config     *snapshotfmt.Config `json:"config"`
}

// Pull asks the store what ref names, and downloads what this host lacks of it.
// A template that the host could not restore, or does not trust, is refused
// first. A pull that fails keeps what had arrived for the next.
func (h *Host) Pull(ctx context.Context, ref string) (*Template, error) {
	lease, _, err := h.acquire(ctx, ref, cache.Options{Refresh: true})
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	return describeLease(ref, lease, false), nil
}

func describeLease(ref string, lease *cache.Lease, stale bool) *Template {
	return &Template{
		Ref: ref, Digest: lease.Digest, Cached: lease.Cached, Previous: lease.Previous, Stale: stale,
		Downloaded: lease.Downloaded, Config: lease.Bundle.Config,
	}
}

func parseRef(ref string) (registry.Ref, error) {
	parsed, err := registry.ParseRef(ref)
	return parsed, errkind.Invalid(err)
}

// acquire returns a template that is trusted and ready to restore, and the
// driver that restores it. The caller closes the lease.
func (h *Host) acquire(ctx context.Context, ref string, opts cache.Options) (*cache.Lease, vmm.Driver, error) {
	return h.acquireFor(ctx, ref, opts, 0)
}

// acquireFor downloads nothing unless there is room for so many sandboxes of the template.
func (h *Host) acquireFor(ctx context.Context, ref string, opts cache.Options, sandboxes int) (*cache.Lease, vmm.Driver, error) {
	if h.broken != nil {
		return nil, nil, h.broken
	}
	parsed, err := registry.ResolveRef(ctx, ref, h.config.Registry(h.dirs, h.log))
	if errors.Is(err, registry.ErrBadRef) {
		err = errkind.Invalid(err)
	}
	if err != nil {
		return nil, nil, err
	}
	if opts.Progress == nil {
		meter := h.newMeter(ref)
		defer meter.finish()
		opts.Progress = meter.part()
	}
	var driver vmm.Driver
	opts.Keys, opts.Log = h.keys, h.log
	// The platform that is accepted last is the lease's.
	opts.Accept = func(p snapshotfmt.Platform) (err error) {
		driver, err = platform.Match(h.dirs, p, h.overrides)
		return err
	}
	if sandboxes > 0 {
		opts.BeforeFetch = func(config *snapshotfmt.Config) error { return h.checkRoom(ctx, driver, config, sandboxes) }
	}
	lease, err := h.cache.Acquire(ctx, parsed, opts)
	if err == nil && driver != nil { // an export needs none
		if caution := platform.Caution(driver.Info()); caution != nil {
			h.log.Warn(caution.Error())
		}
	}
	return lease, driver, err
}

// acquireLatest is for those who want what a tag names now, but had rather
// have what it named before than nothing.
func (h *Host) acquireLatest(ctx context.Context, ref string, opts cache.Options) (lease *cache.Lease, stale bool, err error) {
	opts.Refresh = true
	lease, _, err = h.acquire(ctx, ref, opts)
	if parsed, _ := parseRef(ref); !cache.Unreachable(err) || parsed.IsLocal() {
		return lease, false, err
	}
	opts.Offline = true
	lease, _, offlineErr := h.acquire(context.WithoutCancel(ctx), ref, opts)
	if offlineErr != nil {
		return nil, false, err
	}
	h.log.Warn(fmt.Sprintf("%v; using the cached template, which may be out of date", err))
	return lease, true, nil
}

// meter shows one or more downloads as one, from the first byte of any.
type meter struct {
	begin func() Progress

	mu          sync.Mutex
	shown       Progress
	done, total int64
}

func (h *Host) newMeter(what string) *meter {
	if h.progress == nil {
		return &meter{}
	}
	return &meter{begin: func() Progress { return h.progress(what) }}
}

// part returns the function that one download reports to.
func (m *meter) part() func(done, total int64) {
	if m.begin == nil {
		return nil
	}
	var lastDone, lastTotal int64
	return func(done, total int64) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.shown == nil {
			m.shown = m.begin()
		}
		m.done, m.total = m.done+done-lastDone, m.total+total-lastTotal
		lastDone, lastTotal = done, total
		m.shown.Update(m.done, m.total)
	}
}

func (m *meter) finish() {
	if m.shown != nil {
		m.shown.Finish()
	}
}
