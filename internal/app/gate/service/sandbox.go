package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Spec is all that a caller chooses about a sandbox.
type Spec struct {
	// Template is a name or an id, as Resolve takes.
	Template string            `json:"template"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Network  Network           `json:"network"`
	// AutoPause pauses the sandbox when its time is up, with DiskOnly without its
	// memory. With AutoResume, traffic wakes it.
	AutoPause  bool `json:"autoPause,omitempty"`
	DiskOnly   bool `json:"diskOnly,omitempty"`
	AutoResume bool `json:"autoResume,omitempty"`
	// PrivatePorts makes its ports need its TrafficToken.
	PrivatePorts bool `json:"privatePorts,omitempty"`
	// MaskHost is the Host of requests to its ports, and HTTPSPorts are those that speak TLS.
	MaskHost   string   `json:"maskHost,omitempty"`
	HTTPSPorts []uint16 `json:"httpsPorts,omitempty"`
	Size       Size     `json:"-"`
	// Timeout is its time-to-live. Zero ends it at once.
	Timeout time.Duration     `json:"timeoutNanos"`
	Env     map[string]string `json:"-"`
	// Ephemeral ends it with this process.
	Ephemeral bool `json:"-"`
}

// HostFor returns the Host that a port sees, in a request that came with asked.
func (spec Spec) HostFor(port uint16, asked string) string {
	return cmp.Or(strings.ReplaceAll(spec.MaskHost, "${PORT}", strconv.Itoa(int(port))), asked)
}

// Size is the hardware that a caller asks for. Zero fields take the template's.
type Size struct {
	CPUs   int
	Memory int64
}

// Check refuses any but m, which a snapshot has fixed.
func (s Size) Check(m snapshotfmt.Machine) error {
	if cmp.Or(s.CPUs, m.CPUs) != m.CPUs || cmp.Or(s.Memory, m.Memory) != m.Memory {
		return errkind.Mark(fmt.Errorf("sbxgate does not resize sandboxes, and this one's template has %d CPUs and %d MiB: build a template of the size that you need",
			m.CPUs, m.Memory>>20), errors.ErrUnsupported)
	}
	return nil
}

// Record is what the gateway keeps of a sandbox. Its state and deadline are its node's.
type Record struct {
	Spec
	// ID is the caller's name for it, which nobody can guess. NodeID is its node's.
	ID     string `json:"id"`
	NodeID string `json:"nodeID"`
	Tenant string `json:"tenant"`
	// TemplateID is the id that Template led to.
	TemplateID string              `json:"templateID"`
	Machine    snapshotfmt.Machine `json:"machine"`
	HasWorkdir bool                `json:"hasWorkdir,omitempty"`
	Started    time.Time           `json:"started"`
	// Inherited is the size of its template, if that is the tenant's own.
	Inherited int64 `json:"inherited,omitempty"`
	// AccessToken opens its commands and files, and TrafficToken its private ports.
	AccessToken  string `json:"accessToken"`
	TrafficToken string `json:"trafficToken"`
	// Boot says that its next resume is a boot.
	Boot bool `json:"boot,omitempty"`
	// Until is the deadline of one that is suspended.
	Until time.Time `json:"until,omitzero"`
}

// Sandbox is a sandbox as it was when it was found.
type Sandbox struct {
	Record
	Guest  Guest
	Paused bool
	// Suspended says that it is paused, though not to its tenant.
	Suspended bool
	// Ends is its deadline, or when it was paused.
	Ends time.Time
}

func view(r Record, guest Guest) Sandbox {
	info := guest.Info()
	if info.State == sandbox.StateRunning {
		return Sandbox{Record: r, Guest: guest, Ends: info.Expires}
	}
	box, _ := Stored(r, info.Paused)
	box.Guest = guest
	return box
}

// entry is a sandbox that exists, or has room reserved for it.
type entry struct {
	id, tenant string
	// turn is held by whoever changes the sandbox.
	turn chan struct{}

	// These belong to Service.mu. The record has no NodeID until the sandbox runs.
	record  Record
	running bool
	// resuming keeps running set, whatever the node says meanwhile.
	resuming bool
	stored   int64
	samples  []Sample
}

func newEntry(r Record) *entry {
	return &entry{id: r.ID, tenant: r.Tenant, turn: make(chan struct{}, 1), record: r}
}

// notFound is the same for a sandbox that has ended, that never was, and that is another's.
func notFound(id string) error {
	return errkind.Mark(fmt.Errorf("sandbox %.64q was not found", id), sandbox.ErrNoSandbox)
}

// Lookup returns the record of any tenant's sandbox, for a caller that has a token
// in place of a key. The sandbox may have ended.
func (s *Service) Lookup(id string) (Record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.sandboxes[id]; e != nil && e.record.NodeID != "" {
		return e.record, nil
	}
	return Record{}, notFound(id)
}

// Records is Lookup for all of them.
func (s *Service) Records() []Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := make([]Record, 0, len(s.sandboxes))
	for _, e := range s.sandboxes {
		if e.record.NodeID != "" {
			all = append(all, e.record)
		}
	}
	return all
}

// entries returns a tenant's sandboxes, or with "", everyone's.
func (s *Service) entries(tenant string) (all []*entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.sandboxes {
		if e.record.NodeID != "" && (tenant == "" || e.tenant == tenant) {
			all = append(all, e)
		}
	}
	return all
}

func (s *Service) entry(t *tenant.Tenant, id string) (*entry, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.sandboxes[id]; e != nil && e.tenant == t.ID && e.record.NodeID != "" {
		return e, nil
	}
	return nil, notFound(id)
}

// Get returns one of a tenant's sandboxes, running or paused, or sandbox.ErrNoSandbox.
func (s *Service) Get(ctx context.Context, t *tenant.Tenant, id string) (Sandbox, error) {
	e, err := s.entry(t, id)
	if err != nil {
		return Sandbox{}, err
	}
	return s.current(ctx, e)
}

// List returns a tenant's sandboxes, in no order.
func (s *Service) List(ctx context.Context, t *tenant.Tenant) (all []Sandbox, _ error) {
	for _, e := range s.entries(t.ID) {
		if box, err := s.current(ctx, e); err == nil {
			all = append(all, box)
		} else if !errors.Is(err, sandbox.ErrNoSandbox) {
			return nil, err
		}
	}
	return all, nil
}

// current asks the node, which ends and pauses sandboxes by itself.
func (s *Service) current(ctx context.Context, e *entry) (Sandbox, error) {
	s.mu.Lock()
	r, wasRunning, size := e.record, e.running, e.stored
	s.mu.Unlock()
	guest, err := s.config.Node.Find(ctx, r.NodeID)
	if err == nil && overdue(guest.Info()) {
		ending, cancel := context.WithDeadline(ctx, guest.Info().Expires.Add(endTimeout))
		_ = guest.Wait(ending) // the node says how it ended
		cancel()
		guest, err = s.config.Node.Find(ctx, r.NodeID)
	}
	if errors.Is(err, sandbox.ErrNoSandbox) || err == nil && guest.Info().State == sandbox.StateFailed {
		s.forgetIdle(e)
		return Sandbox{}, notFound(e.id)
	} else if err != nil {
		return Sandbox{}, err
	}
	s.mu.Lock()
	r.Until = cmp.Or(e.record.Until, r.Until) // it may have been suspended, or woken, meanwhile
	s.mu.Unlock()
	box := view(r, guest)
	if _, lives := Stored(r, box.Ends); box.Paused && !lives {
		s.endIdle(ctx, e, guest)
		return Sandbox{}, notFound(e.id)
	}
	if !box.Paused {
		size = 0
	} else if wasRunning || size == 0 {
		size = s.config.Node.PausedSize(ctx, r.NodeID)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e.running, e.stored = e.resuming || !box.Paused, size
	return box, nil
}

// endTimeout is how long past its deadline a sandbox is waited for, so that callers
// do not see it running while it is being paused or stopped.
const endTimeout = 30 * time.Second

func overdue(info sandbox.Info) bool {
	return info.State == sandbox.StateRunning && !info.Expires.IsZero() && time.Now().After(info.Expires)
}

// forgetIdle leaves a sandbox that is being changed, which may be missing for a moment.
func (s *Service) forgetIdle(e *entry) {
	select {
	case e.turn <- struct{}{}:
		s.forget(e)
		<-e.turn
	default:
	}
}

// endIdle ends a suspended sandbox whose time is up, which has no supervisor to do it.
func (s *Service) endIdle(ctx context.Context, e *entry, guest Guest) {
	select {
	case e.turn <- struct{}{}:
		if guest.Stop(ctx) == nil { // or else at the next poll
			s.forget(e)
		}
		<-e.turn
	default:
	}
}

func (s *Service) forget(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sandboxes[e.id] == e { // or it has left, and may have come back
		delete(s.sandboxes, e.id)
		s.erase(sandboxesDir, e.id)
	}
}

// change is hold for a sandbox that is not suspended, or no longer.
func (s *Service) change(ctx context.Context, t *tenant.Tenant, id string, do func(context.Context, *entry, Sandbox) error) error {
	return s.hold(ctx, t, id, func(ctx context.Context, e *entry, box Sandbox) (err error) {
		if box.Suspended {
			if box, err = s.wake(ctx, e, box.Record); err != nil {
				return err
			}
		}
		return do(ctx, e, box)
	})
}

// hold calls do while nobody else changes the sandbox. Once begun it is not
// cancelled, so that a caller who leaves cannot part a record from its sandbox.
func (s *Service) hold(ctx context.Context, t *tenant.Tenant, id string, do func(context.Context, *entry, Sandbox) error) error {
	e, err := s.entry(t, id)
	if err != nil {
		return err
	}
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	box, err := s.current(ctx, e)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	return nodeError(do(ctx, e, box))
}

// nodeError keeps what a store lacks from passing for the caller's mistake, whose
// message the caller would be shown.
func nodeError(err error) error {
	if errors.Is(err, errkind.ErrNotFound) {
		return errors.New(err.Error())
	}
	return err
}

// changeTimeout only ends what is stuck.
const changeTimeout = 15 * time.Minute

// keep makes r the entry's record. One that can come to be paused is flushed.
func (s *Service) keep(e *entry, r Record, paused bool) error {
	if err := s.save(sandboxesDir, r.ID, r, paused || r.AutoPause); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e.record = r
	return nil
}
