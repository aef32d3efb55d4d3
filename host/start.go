package host

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/cache"
	"github.com/sbxkit/sbxkit/internal/supervisor"
)

// Start restores a sandbox from the template that ref names, pulling what is
// missing, and returns when it is ready: its clock is set, its kernel's random
// generator is reseeded, it has its own hostname and machine id, and on_restore
// has finished. A tag that is cached is used without asking the store.
//
// ctx bounds only the start. The sandbox runs until it is stopped, in a process
// of its own that runs this program's executable again.
func (h *Host) Start(ctx context.Context, ref string, opts StartOptions) (*Sandbox, error) {
	began := time.Now()
	options, err := opts.forSupervisor()
	if err != nil {
		return nil, err
	}
	s, err := h.restore(ctx, ref, cache.Options{Lazy: opts.Lazy, NoFill: opts.NoFill}, supervisor.Spec{Template: ref, Options: options, Began: began})
	if err != nil {
		return nil, err
	}
	return s, s.release(opts)
}

// restore fills in spec from the template that ref names. The sandbox ends with
// this process until it is released.
func (h *Host) restore(ctx context.Context, ref string, pull cache.Options, spec supervisor.Spec) (*Sandbox, error) {
	lease, driver, err := h.acquire(ctx, ref, pull)
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	spec.Dirs, spec.Driver, spec.Bundle, spec.Digest = h.dirs, driver, lease.Bundle, lease.Digest
	spec.HotFile, spec.SpareDir, spec.SmallPages = lease.HotFile, lease.SpareDir, lease.Lazy
	spec.Hold, spec.Watch = lease.Hold, lease.Watch
	spec.CachedTag = !lease.Resolved && !strings.Contains(ref, "@")
	inner, err := supervisor.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &Sandbox{inner}, nil
}

// claim makes a warm sandbox ready. If it fails, the sandbox is stopped; if it
// had died while it waited, the error is ErrStopped.
func (s *Sandbox) claim(ctx context.Context, opts StartOptions) error {
	options, err := opts.forSupervisor()
	if err != nil {
		return errors.Join(err, s.Stop(ctx))
	}
	if err := s.inner.Claim(ctx, options); err != nil {
		return err
	}
	return s.release(opts)
}

func (s *Sandbox) release(opts StartOptions) error {
	if opts.Ephemeral {
		return nil
	}
	return s.inner.Detach()
}

// Sandbox returns the sandbox whose id is, or alone begins with, id. Any process
// of the same user may have started it.
func (h *Host) Sandbox(id string) (*Sandbox, error) {
	inner, err := supervisor.Open(h.dirs, id)
	if err != nil {
		return nil, err
	}
	return &Sandbox{inner}, nil
}

// Sandboxes lists the host's sandboxes, oldest first, with the last hundred that
// failed. It cleans up after any whose supervisor was killed.
func (h *Host) Sandboxes() ([]SandboxInfo, error) {
	all, err := supervisor.List(h.dirs)
	return convert(all, describe), err
}
