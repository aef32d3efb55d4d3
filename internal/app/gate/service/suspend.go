package service

import (
	"context"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

// A suspended sandbox is one that was paused for the operator's sake. To its tenant
// it still runs: it keeps its deadline, and the next call that needs it wakes it.

// Suspend pauses any tenant's sandbox, and then calls then, if that is not nil, while
// nobody else can change it. One that its tenant has paused stays as it is.
func (s *Service) Suspend(ctx context.Context, id string, then func(Sandbox) error) error {
	r, err := s.Lookup(id)
	if err != nil {
		return err
	}
	return s.hold(ctx, &tenant.Tenant{ID: r.Tenant}, id, func(ctx context.Context, e *entry, box Sandbox) (err error) {
		if !box.Paused && !box.Suspended {
			r := box.Record
			r.Until = box.Ends
			box, err = s.pauseAs(ctx, e, box, r)
		}
		if err != nil || then == nil {
			return err
		}
		return then(box)
	})
}

// wake needs no room of its tenant's, for whom it never stopped counting.
func (s *Service) wake(ctx context.Context, e *entry, r Record) (Sandbox, error) {
	opts, err := s.resumeOptions(r, time.Until(r.Until))
	if err != nil {
		return Sandbox{}, err
	}
	guest, err := s.config.Node.Resume(ctx, r.NodeID, opts)
	if err != nil {
		return Sandbox{}, err
	}
	r.Until = time.Time{}
	return view(r, guest), s.keep(e, r, true)
}

// Admit serves a sandbox that another Service recorded. This one's Node must find it, paused.
func (s *Service) Admit(r Record) error {
	r.PrivatePorts = r.PrivatePorts || s.config.PrivatePorts
	if err := s.save(sandboxesDir, r.ID, r, true); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes[r.ID] = newEntry(r)
	return nil
}

// Starting reports whether any sandbox has room reserved, and no record yet.
func (s *Service) Starting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.sandboxes {
		if e.record.NodeID == "" {
			return true
		}
	}
	return false
}

// Forget drops the record of a sandbox that is now another Service's to serve.
func (s *Service) Forget(id string) {
	s.mu.Lock()
	e := s.sandboxes[id]
	s.mu.Unlock()
	if e != nil {
		s.forget(e)
	}
}

// Stored describes a sandbox that was paused at a time, from its record alone. It
// has no Guest. The result is false if its time is up.
func Stored(r Record, paused time.Time) (Sandbox, bool) {
	switch {
	case r.Until.IsZero():
		return Sandbox{Record: r, Paused: true, Ends: paused}, true
	case time.Now().Before(r.Until):
		return Sandbox{Record: r, Suspended: true, Ends: r.Until}, true
	}
	return Sandbox{Record: r, Paused: true, Ends: r.Until}, r.AutoPause
}
