package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// Table is a Backend with a view of it in memory. Get and List read the view. The
// other methods ask the server, and what they learn is in the view when they return.
// A Table is safe for concurrent use.
type Table[T any] struct {
	backend Backend[T]
	filled  chan struct{}
	fill    sync.Once

	mu        sync.RWMutex
	rows      map[string]row[T]
	watched   uint64 // the revision that the watch has reached
	listeners []func(name string, value *T)
}

type row[T any] struct {
	Entry[T]
	gone bool // deleted, though the watch has yet to say so
}

// Watch returns once the view is filled, and keeps it so until ctx ends.
func Watch[T any](ctx context.Context, b Backend[T]) (*Table[T], error) { return WatchOne(ctx, b, "") }

// WatchOne is Watch for a view of one record.
func WatchOne[T any](ctx context.Context, b Backend[T], name string) (*Table[T], error) {
	t := &Table[T]{backend: b, filled: make(chan struct{}), rows: map[string]row[T]{}}
	go b.Watch(ctx, name, (*sink[T])(t))
	select {
	case <-t.filled:
		return t, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for the API server: %w", context.Cause(ctx))
	}
}

// Get returns a record from the view.
func (t *Table[T]) Get(name string) (Entry[T], bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if r, ok := t.rows[name]; ok && !r.gone {
		return r.Entry, true
	}
	return Entry[T]{Name: name}, false
}

// List returns the view, in no order.
func (t *Table[T]) List() []Entry[T] {
	t.mu.RLock()
	defer t.mu.RUnlock()
	all := make([]Entry[T], 0, len(t.rows))
	for _, r := range t.rows {
		if !r.gone {
			all = append(all, r.Entry)
		}
	}
	return all
}

// Listen calls changed for each record, and then for each change, in order, with nil
// for a deletion. The view is locked meanwhile, so changed is quick and leaves the Table alone.
func (t *Table[T]) Listen(changed func(name string, value *T)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.listeners = append(t.listeners, changed)
	for name, r := range t.rows {
		if !r.gone {
			changed(name, &r.Value)
		}
	}
}

// Read is as in Backend.
func (t *Table[T]) Read(ctx context.Context, name string) (Entry[T], error) {
	before, _ := t.Get(name)
	e, err := t.backend.Read(ctx, name)
	if err == nil {
		t.learn(e)
	} else if errors.Is(err, errkind.ErrNotFound) {
		t.bury(name, before.Revision)
	}
	return e, err
}

// ReadAll is as in Backend. It is for a name that the view lacks, which may be just made.
func (t *Table[T]) ReadAll(ctx context.Context, tenant string) ([]Entry[T], error) {
	all, err := t.backend.ReadAll(ctx, tenant)
	for _, e := range all {
		t.learn(e)
	}
	return all, err
}

// Swap is as in Backend.
func (t *Table[T]) Swap(ctx context.Context, e Entry[T]) (Entry[T], error) {
	e, err := t.backend.Swap(ctx, e)
	if err == nil {
		t.learn(e)
	}
	return e, err
}

// Delete is as in Backend.
func (t *Table[T]) Delete(ctx context.Context, name string, revision uint64) error {
	err := t.backend.Delete(ctx, name, revision)
	if err == nil || errors.Is(err, errkind.ErrNotFound) {
		t.bury(name, revision)
	}
	return err
}

// Update swaps a record for what edit makes of it, again and again until nobody has
// come between. Its Revision is zero if there is none. edit may first be shown one
// that is out of date, and replaces a map or a slice rather than change it.
func (t *Table[T]) Update(ctx context.Context, name string, edit func(*Entry[T]) error) (Entry[T], error) {
	e, _ := t.Get(name)
	return update(ctx, t, e, edit)
}

type swapper[T any] interface {
	Read(ctx context.Context, name string) (Entry[T], error)
	Swap(ctx context.Context, e Entry[T]) (Entry[T], error)
}

func update[T any](ctx context.Context, b swapper[T], e Entry[T], edit func(*Entry[T]) error) (Entry[T], error) {
	for name := e.Name; ; {
		if err := edit(&e); err != nil {
			return Entry[T]{}, err
		}
		written, err := b.Swap(ctx, e)
		if !errors.Is(err, errkind.ErrConflict) {
			return written, err
		}
		if e, err = b.Read(ctx, name); errors.Is(err, errkind.ErrNotFound) {
			e = Entry[T]{Name: name}
		} else if err != nil {
			return e, err
		}
	}
}

// learn takes only what is ahead of the watch, which may have seen the record deleted since.
func (t *Table[T]) learn(e Entry[T]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.Revision > max(t.watched, t.rows[e.Name].Revision) {
		t.put(e)
	}
}

func (t *Table[T]) bury(name string, revision uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r, ok := t.rows[name]; ok && r.Revision <= revision {
		t.remove(name)
		t.rows[name] = row[T]{Entry[T]{Name: name, Revision: revision}, true}
	}
}

func (t *Table[T]) put(e Entry[T]) {
	t.rows[e.Name] = row[T]{Entry: e}
	for _, changed := range t.listeners {
		changed(e.Name, &e.Value)
	}
}

func (t *Table[T]) remove(name string) {
	r, ok := t.rows[name]
	delete(t.rows, name)
	if ok && !r.gone {
		for _, changed := range t.listeners {
			changed(name, nil)
		}
	}
}

// sink is the side of a Table that its watch sees.
type sink[T any] Table[T]

func (s *sink[T]) Replace(all []Entry[T], revision uint64) {
	t := (*Table[T])(s)
	t.mu.Lock()
	defer t.mu.Unlock()
	// Revisions go back when etcd is restored, so those that the watch gave do not count as ahead.
	ahead := func(name string) bool { return t.rows[name].Revision > max(revision, t.watched) }
	listed := make(map[string]bool, len(all))
	for _, e := range all {
		if listed[e.Name] = true; !ahead(e.Name) && t.rows[e.Name].Revision != e.Revision {
			t.put(e)
		}
	}
	for name := range t.rows {
		if !listed[name] && !ahead(name) {
			t.remove(name)
		}
	}
	t.watched = revision
	t.fill.Do(func() { close(t.filled) })
}

func (s *sink[T]) Put(e Entry[T]) {
	t := (*Table[T])(s)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.watched = e.Revision; e.Revision > t.rows[e.Name].Revision {
		t.put(e)
	}
}

func (s *sink[T]) Remove(name string, revision uint64) {
	t := (*Table[T])(s)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.watched = revision; revision >= t.rows[name].Revision {
		t.remove(name)
	}
}

// Signal wakes one loop, however often it is raised meanwhile.
type Signal chan struct{}

// NewSignal returns one that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never waits.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Notify raises s at each change of the view.
func (t *Table[T]) Notify(s Signal) { t.Listen(func(string, *T) { s.Raise() }) }
