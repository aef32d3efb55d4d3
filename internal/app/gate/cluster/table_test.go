package cluster_test

import (
	"context"
	"errors"
	"maps"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func put[T any](b cluster.Backend[T], name string, value T) {
	e, _ := b.Read(context.Background(), name) // there may be none
	fatal.Must(b.Swap(context.Background(), cluster.Entry[T]{Name: name, Revision: e.Revision, Value: value}))
}

type moved = cluster.Entry[cluster.Moved]

// lagging holds back what a watch says, and lets it overtake the answer to a write.
type lagging struct {
	cluster.Backend[cluster.Moved]
	sink      cluster.Sink[cluster.Moved]
	queue     []func()
	meanwhile func()
}

func (l *lagging) Watch(ctx context.Context, only string, sink cluster.Sink[cluster.Moved]) {
	l.sink = sink
	l.Backend.Watch(ctx, only, l)
}
func (l *lagging) Replace(all []moved, revision uint64) { l.sink.Replace(all, revision) }
func (l *lagging) Put(e moved)                          { l.queue = append(l.queue, func() { l.sink.Put(e) }) }
func (l *lagging) Remove(name string, revision uint64) {
	l.queue = append(l.queue, func() { l.sink.Remove(name, revision) })
}

func (l *lagging) Swap(ctx context.Context, e moved) (moved, error) {
	defer l.meanwhile()
	return l.Backend.Swap(ctx, e)
}

func (l *lagging) deliver(n int) {
	for _, event := range l.queue[:n] {
		event()
	}
	l.queue = l.queue[n:]
}

func TestAViewHasItsOwnWritesAtOnceAndEndsAsTheServerIs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ctx, server := t.Context(), clustertest.Memory().Moved
		slow := &lagging{Backend: server}
		table := fatal.Must(cluster.Watch(ctx, slow))
		heard := map[string]string{}
		table.Listen(func(name string, m *cluster.Moved) {
			if delete(heard, name); m != nil {
				heard[name] = m.Node
			}
		})
		names, nodes := rapid.SampledFrom([]string{"a", "b"}), rapid.StringMatching("[a-z]{6}")
		other := func(t *rapid.T) {
			name := names.Draw(t, "name")
			if e, err := server.Read(ctx, name); err == nil && rapid.Bool().Draw(t, "delete") {
				fatal.Must(0, server.Delete(ctx, name, e.Revision))
			} else {
				put(server, name, cluster.Moved{Node: nodes.Draw(t, "node")})
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"another writes":    other,
			"the watch goes on": func(t *rapid.T) { slow.deliver(rapid.IntRange(0, len(slow.queue)).Draw(t, "events")) },
			"we write": func(t *rapid.T) {
				name, overtaken := names.Draw(t, "name"), rapid.Bool().Draw(t, "overtaken")
				slow.meanwhile = func() {
					if overtaken {
						other(t)
						slow.deliver(len(slow.queue))
					}
				}
				written := fatal.Must(table.Update(ctx, name, func(e *moved) error { e.Value.Node = nodes.Draw(t, "node"); return nil }))
				if got, _ := table.Get(name); !overtaken && got != written {
					t.Fatalf("wrote %v, and the view has %v", written, got)
				}
			},
			"we delete": func(t *rapid.T) {
				name := names.Draw(t, "name")
				if e, err := table.Read(ctx, name); err == nil {
					fatal.Must(0, table.Delete(ctx, name, e.Revision))
				}
				if got, ok := table.Get(name); ok {
					t.Fatalf("the view still has %v", got)
				}
			},
		})
		slow.deliver(len(slow.queue))
		nodesOf := func(all []moved) map[string]string {
			byName := map[string]string{}
			for _, e := range all {
				byName[e.Name] = e.Value.Node
			}
			return byName
		}
		if want, got := nodesOf(fatal.Must(server.ReadAll(ctx, ""))), nodesOf(table.List()); !maps.Equal(got, want) || !maps.Equal(heard, want) {
			t.Fatalf("the server has %v, the view %v, and its listener %v", want, got, heard)
		}
	})
}

func TestAViewFollowsAListAfterAnOutage(t *testing.T) {
	server := clustertest.Memory().Moved
	put(server, "kept", cluster.Moved{})
	put(server, "gone", cluster.Moved{})
	slow := &lagging{Backend: server, meanwhile: func() {}}
	table := fatal.Must(cluster.Watch(t.Context(), slow))
	put(server, "other", cluster.Moved{})
	fatal.Must(table.Swap(t.Context(), moved{Name: "newer than the list"}))
	slow.sink.Replace([]moved{{Name: "kept", Revision: 1}, {Name: "other", Revision: 3}}, 3)
	for name, want := range map[string]bool{"kept": true, "gone": false, "other": true, "newer than the list": true} {
		if _, has := table.Get(name); has != want {
			t.Errorf("%s: in the view is %t", name, has)
		}
	}
	if _, err := table.Swap(t.Context(), moved{Name: "kept"}); !errors.Is(err, errkind.ErrConflict) {
		t.Errorf("making it again: %v", err)
	}
}

// bubble runs a test on a fake clock, with a fake cluster.
func bubble(t *testing.T, test func(*testing.T, *clustertest.Fake)) {
	synctest.Test(t, func(t *testing.T) { test(t, clustertest.Memory()) })
}
