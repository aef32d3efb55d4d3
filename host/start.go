package host

import (
	"context"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/vmm"
)

// Start restores a sandbox from the template that ref names, pulling what is
// missing, and returns when it is ready: its clock is set, its kernel's random
// generator is reseeded, it has its own hostname and machine id, and on_restore
// has finished. A tag that is cached is used without asking the store.
// If the host cannot hold the sandbox, even with its pools emptied, the error is ErrNoRoom.
//
// ctx bounds only the start. The sandbox runs until it is stopped, in a process
// of its own that runs this program's executable again.
func (h *Host) Start(ctx context.Context, ref string, opts StartOptions) (*Sandbox, error) {
	began := time.Now()
	opts, err := opts.Bind()
	if err != nil {
		return nil, err
	}
	lease, driver, err := h.acquireFor(ctx, ref, cache.Options{Lazy: opts.Lazy, NoFill: opts.NoFill}, 1)
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	cachedTag := !lease.Resolved && !strings.Contains(ref, "@")
	s, err := h.restore(ctx, lease, driver, launch.Spec{Template: ref, Options: opts, CachedTag: cachedTag, Began: began})
	if err != nil {
		return nil, err
	}
	return s, s.release(opts.Ephemeral)
}

// restore fills in spec from a leased template. The sandbox ends with this
// process until it is released.
func (h *Host) restore(ctx context.Context, lease *cache.Lease, driver vmm.Driver, spec launch.Spec) (*Sandbox, error) {
	spec.Dirs, spec.Driver, spec.Bundle, spec.Digest = h.dirs, driver, lease.Bundle, lease.Digest
	spec.HotFile, spec.SpareDir, spec.SmallPages = lease.HotFile, lease.SpareDir, lease.Lazy
	spec.Hold, spec.Watch, spec.Executable = lease.Hold, lease.Watch, h.supervisor
	spec.Origin, spec.Entry = capture.Template{Ref: lease.Ref, Config: lease.Bundle.Config}, lease.Dir
	spec.Node = h.nodeFor(driver)
	inner, err := launch.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &Sandbox{h, inner}, nil
}

func (s *Sandbox) release(ephemeral bool) error {
	if ephemeral {
		return nil
	}
	return s.inner.Detach()
}

// Sandbox returns the sandbox that has this id or name, or whose id alone begins so.
// Any process of the same user may have started it.
func (h *Host) Sandbox(id string) (*Sandbox, error) {
	inner, err := control.Open(h.dirs, id)
	if err != nil {
		return nil, err
	}
	return &Sandbox{h, inner}, nil
}

// Sandboxes lists the host's sandboxes, oldest first, with the paused ones and
// the last hundred that failed. It cleans up after any whose supervisor was killed.
func (h *Host) Sandboxes() ([]SandboxInfo, error) {
	records, err := state.List(h.dirs)
	all := make([]SandboxInfo, len(records))
	for i, r := range records {
		all[i] = r.Info
		if r.State == StatePaused {
			if _, _, err := h.readPaused(r); err != nil {
				all[i].Reason = err.Error()
			}
		}
	}
	return all, err
}
