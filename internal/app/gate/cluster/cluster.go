package cluster

import (
	"context"
	"log/slog"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

// Cluster is one process's way to the fleet's records.
type Cluster struct {
	// Machines, Members and Assignments go by the name of the machine.
	Machines    Backend[Machine]
	Members     Backend[Member]
	Assignments Backend[Assignment]
	// Templates go by the name that callers give. A write changes only the Status.
	Templates Backend[Template]
	// Keys go by their name in lower case.
	Keys Backend[tenant.Key]
	// Owned templates go by their ID.
	Owned Backend[Owned]
	// Moved sandboxes go by MovedName.
	Moved Backend[Moved]
	// Leases are for Lead.
	Leases Backend[Lease]

	// Announce tells the operator of something that happened.
	Announce func(ctx context.Context, event Event) error
	Log      *slog.Logger
}

// Event is a line in `kubectl describe`.
type Event struct {
	// Kind, Name and UID say what it is about.
	Kind, Name, UID string
	Warning         bool
	Reason, Message string
}

// The kinds of thing that an Event is about.
const (
	KindTemplate = "SandboxTemplate"
	KindMember   = "SandboxNode"
)

// Entry is one record. What its Value points to is shared, and is never changed.
type Entry[T any] struct {
	Name string
	// Revision grows with each write to the Backend. Zero means that there is no such record.
	Revision uint64
	Value    T
}

// Backend keeps the records of one kind. Its errors are errkind.ErrNotFound,
// errkind.ErrConflict, errkind.ErrDenied, and errkind.ErrTemporary, after which a
// write may or may not have been made.
type Backend[T any] interface {
	Read(ctx context.Context, name string) (Entry[T], error)
	// ReadAll returns a tenant's records, or with an empty ID, everyone's.
	ReadAll(ctx context.Context, tenant string) ([]Entry[T], error)
	// Swap writes a record if it is still at e.Revision, or with zero, if there is
	// none. Of those who try at once, one wins, and the others get ErrConflict.
	Swap(ctx context.Context, e Entry[T]) (Entry[T], error)
	// Delete removes a record if it is still at this revision.
	Delete(ctx context.Context, name string, revision uint64) error
	// Watch tells sink of all records, or of the only one so named, until ctx ends.
	// It outlasts the server's absence.
	Watch(ctx context.Context, only string, sink Sink[T])
}

// Sink is told of records in the order of their revisions, first by Replace.
type Sink[T any] interface {
	Replace(all []Entry[T], revision uint64)
	Put(e Entry[T])
	Remove(name string, revision uint64)
}

// Tenanted is a record that ReadAll finds by its tenant.
type Tenanted interface{ TenantID() string }
