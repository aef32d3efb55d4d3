package host

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Resume runs a paused sandbox again, with its id, name, labels, hostname and machine
// id. Its clock is set and its kernel's generator reseeded; on_restore does not run.
// Resuming one that runs returns it as it is.
//
// what is the id or name of a sandbox on this host, which keeps its allowlist, ports
// and time-to-live and fetches its secrets and injected values anew, under what opts sets. Otherwise it
// is a reference to one that a pause stored, which gets only what opts grants.
func (h *Host) Resume(ctx context.Context, what string, opts StartOptions) (*Sandbox, error) {
	began := time.Now()
	opts, err := opts.Bind()
	if err != nil {
		return nil, err
	}
	r, err := state.Find(h.dirs, what)
	if errors.Is(err, ErrNoSandbox) {
		s, unstored := h.resumeStored(ctx, what, launch.Spec{Template: what, Options: opts, Began: began})
		if !strings.ContainsAny(what, ":/@") && (errors.Is(unstored, registry.ErrNotFound) || errors.Is(unstored, ErrInvalidOption)) {
			return nil, err
		}
		return s, unstored
	} else if err != nil {
		return nil, err
	}
	s, err := h.whilePaused(ctx, r.ID, func() (*Sandbox, error) { return h.resumeLocal(ctx, r.ID, launch.Spec{Options: opts, Began: began}) })
	if err != nil {
		return nil, fmt.Errorf("resuming %s: %w", r.ID, err)
	}
	return s, nil
}

// whilePaused calls resume unless the sandbox runs, while nobody else can resume it.
func (h *Host) whilePaused(ctx context.Context, id string, resume func() (*Sandbox, error)) (*Sandbox, error) {
	lock, err := state.LockPaused(ctx, h.dirs, id)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	// A supervisor beside a paused sandbox is ending its pause, or finishing the
	// resume of a caller that was killed.
	for !state.Gone(h.dirs, filepath.Join(h.dirs.Sandboxes(), id)) {
		if s, err := h.Sandbox(id); err == nil && s.Info().State == StateRunning {
			return s, nil
		}
		if err := pace.Sleep(ctx, 2*time.Millisecond); err != nil {
			return nil, err
		}
	}
	return resume()
}

func (h *Host) resumeLocal(ctx context.Context, id string, spec launch.Spec) (*Sandbox, error) {
	r, err := state.Find(h.dirs, id)
	if err != nil {
		return nil, err
	} else if r.State != StatePaused {
		return nil, fmt.Errorf("it %w: %s", ErrStopped, r.Reason)
	}
	c, driver, err := h.readPaused(r)
	if err != nil {
		return nil, err
	}
	if asked := spec.Options.State; asked != "" && c.Options.State != "" && asked != c.Options.State {
		return nil, fmt.Errorf("%w: it has the state volume %s mounted, and cannot take another", ErrInvalidOption, c.Options.State)
	}
	if spec.Options, err = over(c.Options, spec.Options).Bind(); err != nil {
		return nil, fmt.Errorf("%w (a secret is fetched anew, and --secret or --inject gives it another source)", err)
	}
	if err := h.checkRoom(ctx, driver, c.Config, 1); err != nil {
		return nil, err
	}
	parent, err := h.openParent(ctx, c)
	if err != nil {
		return nil, err
	}
	defer parent.close()
	spec.Driver, spec.Resume, spec.VolumeTime = driver, id, c.VolumeTime
	s, err := parent.start(context.WithoutCancel(ctx), r.Info, spec)
	if err != nil {
		return nil, err
	}
	return s, s.release(spec.Options.Ephemeral)
}

// readPaused returns a paused sandbox's capture and the driver that resumes it.
func (h *Host) readPaused(r state.Record) (*capture.Capture, vmm.Driver, error) {
	c, err := capture.Read(r.Dir)
	if err != nil {
		return nil, nil, err
	}
	driver, err := h.matchPaused(c)
	return c, driver, err
}

// matchPaused allows emulation, since this host has run the sandbox so before.
func (h *Host) matchPaused(c *capture.Capture) (vmm.Driver, error) {
	overrides := h.overrides
	overrides.AllowEmulated = true
	driver, err := platform.Match(h.dirs, c.Config.Platform, overrides)
	if err == nil && driver.Info().Jailer != "" { // the configuration has the jail's settings
		err = h.broken
	}
	return driver, err
}

// resumeStored asks the store, since a sandbox may be paused to one tag again and again.
func (h *Host) resumeStored(ctx context.Context, ref string, spec launch.Spec) (*Sandbox, error) {
	opts := spec.Options
	lease, driver, err := h.acquireFor(ctx, ref, cache.Options{Refresh: true, Lazy: opts.Lazy, NoFill: opts.NoFill}, 1)
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	was := lease.Bundle.Config.Sandbox
	if was == nil || !was.Paused || !wire.IsID(was.ID) {
		return nil, errkind.Mark(fmt.Errorf("%s is a template, not a paused sandbox: use `sbxpull start`", ref), ErrRefused)
	}
	if spec.Options, err = over(StartOptions{Name: was.Name, Labels: was.Labels}, opts).Bind(); err != nil {
		return nil, err
	}
	return h.whilePaused(ctx, was.ID, func() (*Sandbox, error) {
		// It replaces a pause that it is or descends from, and no other work.
		if r, err := state.FindPaused(h.dirs, was.ID); err == nil {
			if local, err := capture.Read(r.Dir); err != nil || !descends(was, local.Config.Sandbox) {
				return nil, errkind.Mark(fmt.Errorf("sandbox %s is paused on this host with work that the stored one lacks: resume it by its id, or stop it first", was.ID), ErrConflict)
			}
		}
		spec.Resume, spec.Authorities = was.ID, capture.AuthoritiesOf(ctx)
		s, err := h.restore(context.WithoutCancel(ctx), lease, driver, spec)
		if err != nil {
			return nil, err
		}
		return s, s.release(opts.Ephemeral)
	})
}

func descends(later, earlier *snapshotfmt.Sandbox) bool {
	return len(earlier.Pauses) > 0 && slices.Contains(later.Pauses, earlier.Pauses[len(earlier.Pauses)-1])
}
