package clustertest

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

// Fake is a cluster in this process, for tests of what is built on one. Anyone may
// write anything to it, also Machines and the Spec of Templates.
type Fake struct {
	*cluster.Cluster

	mu       sync.Mutex
	revision uint64
	down     bool
	calls    int
	events   []cluster.Event
}

// Memory returns an empty Fake.
func Memory() *Fake {
	f := &Fake{}
	f.Cluster = &cluster.Cluster{
		Machines: newTable[cluster.Machine](f), Members: newTable[cluster.Member](f), Assignments: newTable[cluster.Assignment](f),
		Templates: newTable[cluster.Template](f), Keys: newTable[tenant.Key](f), Owned: newTable[cluster.Owned](f), Moved: newTable[cluster.Moved](f),
		Leases: newTable[cluster.Lease](f), Announce: f.announce, Log: logging.Discard,
	}
	return f
}

// SetDown makes every read and write fail, or work again.
func (f *Fake) SetDown(down bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.down = down
}

// Calls counts reads and writes.
func (f *Fake) Calls() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.calls
}

// Events returns what was announced.
func (f *Fake) Events() []cluster.Event {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.events)
}

func (f *Fake) announce(ctx context.Context, event cluster.Event) error {
	return f.call(ctx, func() error {
		f.events = append(f.events, event)
		return nil
	})
}

func (f *Fake) call(ctx context.Context, do func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.calls++; f.down || ctx.Err() != nil {
		return fmt.Errorf("the API server does not answer: %w", errkind.ErrTemporary)
	}
	return do()
}

type table[T any] struct {
	fake    *Fake
	entries map[string]cluster.Entry[T]
	sinks   map[cluster.Sink[T]]string
}

func newTable[T any](f *Fake) *table[T] {
	return &table[T]{f, map[string]cluster.Entry[T]{}, map[cluster.Sink[T]]string{}}
}

func (t *table[T]) Read(ctx context.Context, name string) (e cluster.Entry[T], err error) {
	err = t.fake.call(ctx, func() error {
		if e = t.entries[name]; e.Revision == 0 {
			return errkind.ErrNotFound
		}
		return nil
	})
	return e, err
}

func (t *table[T]) ReadAll(ctx context.Context, tenant string) (all []cluster.Entry[T], err error) {
	err = t.fake.call(ctx, func() error {
		for _, e := range t.entries {
			if tenant == "" || any(e.Value).(cluster.Tenanted).TenantID() == tenant {
				all = append(all, e)
			}
		}
		return nil
	})
	return all, err
}

func (t *table[T]) Swap(ctx context.Context, e cluster.Entry[T]) (written cluster.Entry[T], err error) {
	err = t.fake.call(ctx, func() error {
		if t.entries[e.Name].Revision != e.Revision {
			return errkind.ErrConflict
		}
		data, err := json.Marshal(e.Value)
		if err != nil {
			return err
		}
		t.fake.revision++
		written = cluster.Entry[T]{Name: e.Name, Revision: t.fake.revision}
		err = json.Unmarshal(data, &written.Value)
		t.entries[e.Name] = written
		t.tell(e.Name, func(s cluster.Sink[T]) { s.Put(written) })
		return err
	})
	return written, err
}

func (t *table[T]) Delete(ctx context.Context, name string, revision uint64) error {
	return t.fake.call(ctx, func() error {
		if e, ok := t.entries[name]; !ok {
			return errkind.ErrNotFound
		} else if e.Revision != revision {
			return errkind.ErrConflict
		}
		t.fake.revision++
		delete(t.entries, name)
		t.tell(name, func(s cluster.Sink[T]) { s.Remove(name, t.fake.revision) })
		return nil
	})
}

func (t *table[T]) tell(name string, do func(cluster.Sink[T])) {
	for sink, only := range t.sinks {
		if only == "" || only == name {
			do(sink)
		}
	}
}

func (t *table[T]) Watch(ctx context.Context, only string, sink cluster.Sink[T]) {
	t.fake.mu.Lock()
	var all []cluster.Entry[T]
	for name, e := range t.entries {
		if only == "" || only == name {
			all = append(all, e)
		}
	}
	sink.Replace(all, t.fake.revision)
	t.sinks[sink] = only
	t.fake.mu.Unlock()
	<-ctx.Done()
	t.fake.mu.Lock()
	defer t.fake.mu.Unlock()
	delete(t.sinks, sink)
}
