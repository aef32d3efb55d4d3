package service

import (
	"context"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// maxKept bounds a tenant's paused sandboxes, and its templates, however small they are.
const maxKept = 10_000

// Use is what a tenant has. Sizes are in bytes.
type Use struct {
	Running, Paused, Templates int
	Memory, Stored             int64
}

// Uses returns the Use of each tenant that has anything, by its ID.
func (s *Service) Uses() map[string]Use {
	return s.usesWith(s.config.Catalog.Templates(""))
}

// UseOf returns the Use of one tenant, by its ID.
func (s *Service) UseOf(id string) Use { return s.usesWith(s.config.Catalog.Templates(id))[id] }

// SandboxUses is Uses without the templates, of which a fleet has many.
func (s *Service) SandboxUses() map[string]Use {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.uses()
}

func (s *Service) usesWith(templates []Template) map[string]Use {
	all := s.SandboxUses()
	for _, t := range templates {
		use := all[t.Tenant]
		use.Templates, use.Stored = use.Templates+1, use.Stored+t.Size
		all[t.Tenant] = use
	}
	return all
}

// uses counts only sandboxes.
func (s *Service) uses() map[string]Use {
	all := map[string]Use{}
	for _, e := range s.sandboxes {
		use := all[e.tenant]
		if e.running {
			use.Running, use.Memory = use.Running+1, use.Memory+e.record.Machine.Memory
		} else {
			use.Paused, use.Stored = use.Paused+1, use.Stored+e.stored
		}
		all[e.tenant] = use
	}
	return all
}

// CountStored adds bytes that are kept elsewhere, such as uploads, to what each tenant
// has stored. count gets a tenant's ID. It is called before the Service is shared.
func (s *Service) CountStored(count func(tenant string) int64) {
	s.counters = append(s.counters, count)
}

// CheckStored refuses a tenant that has no room to store more bytes. For what has
// no size until it is made, more is zero, and so the last one may pass the limit.
func (s *Service) CheckStored(t *tenant.Tenant, more int64) error {
	use := s.UseOf(t.ID)
	for _, count := range s.counters {
		use.Stored += count(t.ID)
	}
	use.Stored += s.deletedButHeld(t)
	switch {
	case max(more, 1) > t.Limits.Stored-use.Stored:
		return tenant.OverLimit("this key stores %s, and its limit is %s: delete snapshots, templates or paused sandboxes",
			units.FormatSize(use.Stored), units.FormatSize(t.Limits.Stored))
	case max(use.Paused, use.Templates) >= maxKept:
		return tenant.OverLimit("a key may keep %d paused sandboxes, and as many templates: delete some", maxKept)
	}
	return nil
}

// deletedButHeld is the size of the templates whose files only paused sandboxes still have.
func (s *Service) deletedButHeld(t *tenant.Tenant) (size int64) {
	counted := map[string]bool{}
	for _, template := range s.Templates(t) {
		counted[template.ID] = true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.sandboxes {
		if e.tenant == t.ID && !e.running && !counted[e.record.TemplateID] {
			counted[e.record.TemplateID], size = true, size+e.record.Inherited
		}
	}
	return size
}

// reserve counts sandboxes, new or paused, as running, if the tenant has room for all of them.
func (s *Service) reserve(ctx context.Context, t *tenant.Tenant, entries ...*entry) error {
	if r := entries[0].record; r.AutoPause && r.NodeID == "" {
		if err := s.CheckStored(t, 0); err != nil {
			return err
		}
	}
	if s.tryReserve(t, entries) == nil {
		return nil
	}
	if _, err := s.List(ctx, t); err != nil { // some may have ended
		return err
	}
	return s.tryReserve(t, entries)
}

func (s *Service) tryReserve(t *tenant.Tenant, entries []*entry) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	use, memory := s.uses()[t.ID], int64(len(entries))*entries[0].record.Machine.Memory
	switch {
	case use.Running+len(entries) > t.Limits.Sandboxes:
		return tenant.OverLimit("this key runs %d sandboxes, and its limit is %d: kill or pause some", use.Running, t.Limits.Sandboxes)
	case use.Memory+memory > t.Limits.Memory:
		return tenant.OverLimit("this key's sandboxes have %s of memory, and %s more would pass its limit of %s: kill or pause some",
			units.FormatSize(use.Memory), units.FormatSize(memory), units.FormatSize(t.Limits.Memory))
	}
	for _, e := range entries {
		s.sandboxes[e.id], e.running, e.resuming = e, true, e.record.NodeID != ""
	}
	return nil
}
