package service

import (
	"context"
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Kill ends a sandbox, running or paused.
func (s *Service) Kill(ctx context.Context, t *tenant.Tenant, id string) error {
	return s.hold(ctx, t, id, func(ctx context.Context, e *entry, box Sandbox) error {
		err := box.Guest.Stop(ctx)
		if err == nil {
			s.forget(e)
		}
		return err
	})
}

// SetTimeout moves a running sandbox's deadline to timeout from now.
func (s *Service) SetTimeout(ctx context.Context, t *tenant.Tenant, id string, timeout time.Duration) error {
	if err := checkTimeout(timeout); err != nil {
		return err
	}
	return s.change(ctx, t, id, func(ctx context.Context, _ *entry, box Sandbox) error {
		return box.Guest.Update(ctx, sandbox.Update{TTL: new(ttl(timeout))})
	})
}

// Pause saves a running sandbox and frees its memory. With diskOnly, it will resume by booting.
func (s *Service) Pause(ctx context.Context, t *tenant.Tenant, id string, diskOnly bool) error {
	return s.change(ctx, t, id, func(ctx context.Context, e *entry, box Sandbox) error {
		if box.Paused {
			return sandbox.ErrPaused
		}
		if err := s.CheckStored(t, 0); err != nil {
			return err
		}
		r := box.Record
		r.Boot, r.Until = diskOnly, time.Time{}
		_, err := s.pauseAs(ctx, e, box, r)
		return err
	})
}

// pauseAs records r first, and takes that back if the pause fails.
func (s *Service) pauseAs(ctx context.Context, e *entry, box Sandbox, r Record) (Sandbox, error) {
	if err := s.keep(e, r, true); err != nil {
		return box, err
	}
	if _, err := box.Guest.Pause(ctx, sandbox.SnapshotOptions{}); err != nil {
		return box, errors.Join(err, s.keep(e, box.Record, false))
	}
	return s.current(ctx, e)
}

// Connect returns a sandbox that runs for at least timeout more, and says whether it
// had to be resumed. With boot, a paused one comes back without its memory.
func (s *Service) Connect(ctx context.Context, t *tenant.Tenant, id string, timeout time.Duration, boot bool) (result Sandbox, resumed bool, _ error) {
	if err := checkTimeout(timeout); err != nil {
		return result, false, err
	}
	err := s.change(ctx, t, id, func(ctx context.Context, e *entry, box Sandbox) (err error) {
		if !box.Paused && time.Until(box.Ends) < timeout {
			err = box.Guest.Update(ctx, sandbox.Update{TTL: new(ttl(timeout))})
		}
		if resumed = box.Paused || errors.Is(err, sandbox.ErrPaused); resumed {
			box.Boot = box.Boot || boot
			result, err = s.resume(ctx, t, e, box.Record, timeout)
		} else {
			result = view(box.Record, box.Guest)
		}
		return err
	})
	return result, resumed, err
}

// minWake is the least time that traffic gives a sandbox which it resumes.
const minWake = 5 * time.Minute

// Running returns a sandbox for traffic to reach. One that is paused is resumed if
// it asked for that, and is otherwise sandbox.ErrPaused.
func (s *Service) Running(ctx context.Context, t *tenant.Tenant, id string) (Sandbox, error) {
	box, err := s.Get(ctx, t, id)
	switch {
	case box.Suspended:
		box, _, err = s.Connect(ctx, t, id, 0, false)
	case err != nil || !box.Paused:
	case box.AutoResume && !box.Boot:
		box, _, err = s.Connect(ctx, t, id, max(box.Timeout, minWake), false)
	default:
		err = sandbox.ErrPaused
	}
	return box, err
}

func (s *Service) resumeOptions(r Record, timeout time.Duration) (sandbox.StartOptions, error) {
	opts := sandbox.StartOptions{TTL: ttl(timeout), OnTTL: sandbox.OnTTLStop, Ephemeral: r.Ephemeral}
	if r.AutoPause {
		opts.OnTTL = sandbox.OnTTLPause
	}
	err := s.grant(&opts, r.Network)
	return opts, err
}

func (s *Service) resume(ctx context.Context, t *tenant.Tenant, e *entry, r Record, timeout time.Duration) (Sandbox, error) {
	opts, err := s.resumeOptions(r, timeout)
	if err != nil {
		return Sandbox{}, err
	}
	if err := s.reserve(ctx, t, e); err != nil {
		return Sandbox{}, err
	}
	var guest Guest
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		e.resuming, e.running = false, guest != nil
	}()
	if r.Boot {
		if err := s.config.Node.Reboot(ctx, r.NodeID); err != nil {
			return Sandbox{}, err
		}
	}
	r.Boot, r.Until = r.AutoPause && r.DiskOnly, time.Time{}
	err = s.keep(e, r, true)
	if err == nil {
		guest, err = s.config.Node.Resume(ctx, r.NodeID, opts)
	}
	if err != nil {
		return Sandbox{}, err
	}
	return view(r, guest), nil
}

// adopt holds the sandboxes of an earlier gateway to today's ceiling, and stops any
// that it had started and not yet recorded, whose ids nobody was told.
func (s *Service) adopt(ctx context.Context) error {
	recorded := map[string]bool{}
	for _, e := range s.entries("") {
		box, err := s.current(ctx, e)
		if errors.Is(err, sandbox.ErrNoSandbox) {
			continue
		} else if err != nil {
			return err
		}
		if recorded[box.NodeID] = true; !box.Paused && !box.Suspended {
			if !box.Until.IsZero() { // it was being suspended, or woken
				box.Until = time.Time{}
				if err := s.keep(e, box.Record, true); err != nil {
					return err
				}
			}
			if err := s.restrict(ctx, box.Guest, box.Network); err != nil {
				s.config.Log.Warn("applying --allow to "+box.NodeID, "error", err)
			}
		}
	}
	all, err := s.config.Node.List(ctx)
	for _, info := range all {
		if info.Labels[labelKept] == "" || recorded[info.ID] || info.State != sandbox.StateRunning {
			continue
		}
		if guest, err := s.config.Node.Find(ctx, info.ID); err == nil {
			s.config.Log.Info("stopping " + info.ID + ", which has no record")
			_ = guest.Stop(ctx) // or else its time runs out
		}
	}
	return err
}
