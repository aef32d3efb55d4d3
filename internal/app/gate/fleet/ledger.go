package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// A swap whose answer is lost may have been made, or may be made yet. So a node writes
// down what it means to do before it asks, and from then on only goes forward.
type phase string

const (
	// taking is from before a node asks for a stored sandbox, until that runs here.
	taking phase = "taking"
	// holding is for as long as the sandbox's record names this node.
	holding phase = "holding"
	// leaving is from before it gives the sandbox up. Its copy never runs again.
	leaving phase = "leaving"
)

// tenure is this node's part in one sandbox's record.
type tenure struct {
	ID     string `json:"id"`
	NodeID string `json:"nodeID"`
	Phase  phase  `json:"phase"`
	// Ref is the snapshot that it came from, if it has moved before.
	Ref string `json:"ref,omitempty"`
	// Next is the record with which it leaves.
	Next cluster.Moved `json:"next,omitzero"`
}

// ledger makes sure that a sandbox runs on one node at most.
type ledger struct {
	dir, node string
	records   cluster.Backend[cluster.Moved]

	mu      sync.Mutex
	tenures map[string]tenure
	turns   map[string]chan struct{}
}

func openLedger(dir, node string, records cluster.Backend[cluster.Moved]) (*ledger, error) {
	l := &ledger{dir: dir, node: node, records: records, tenures: map[string]tenure{}, turns: map[string]chan struct{}{}}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		if file.Name()[0] == '.' {
			continue
		}
		var t tenure
		if err := atomicfile.ReadJSON(filepath.Join(dir, file.Name()), &t); err != nil { // without it, a sandbox could come to run twice
			return nil, fmt.Errorf("reading %s: %w", filepath.Join(dir, file.Name()), err)
		}
		l.tenures[t.ID] = t
	}
	return l, err
}

// lock is held around each of the steps below.
func (l *ledger) lock(id string) (unlock func()) {
	for {
		l.mu.Lock()
		turn, held := l.turns[id]
		if !held {
			turn = make(chan struct{})
			l.turns[id] = turn
			l.mu.Unlock()
			return func() {
				l.mu.Lock()
				defer l.mu.Unlock()
				delete(l.turns, id)
				close(turn)
			}
		}
		l.mu.Unlock()
		<-turn
	}
}

func (l *ledger) get(id string) tenure {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tenures[id]
}

func (l *ledger) ids() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.tenures))
}

func (l *ledger) path(id string) string { return filepath.Join(l.dir, cluster.MovedName(id)+".json") }

func (l *ledger) put(t tenure) error {
	if err := atomicfile.WriteLastingJSON(l.path(t.ID), t); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tenures[t.ID] = t
	return nil
}

func (l *ledger) remove(id string) error {
	if err := os.Remove(l.path(id)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.tenures, id)
	return nil
}

// read gives a record that does not exist the revision zero.
func (l *ledger) read(ctx context.Context, id string) (cluster.Entry[cluster.Moved], error) {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	e, err := l.records.Read(ctx, cluster.MovedName(id))
	if errors.Is(err, errkind.ErrNotFound) {
		return cluster.Entry[cluster.Moved]{Name: cluster.MovedName(id)}, nil
	}
	return e, err
}

func (l *ledger) swap(ctx context.Context, e cluster.Entry[cluster.Moved], holder string) (cluster.Entry[cluster.Moved], error) {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	e.Value.Node = holder
	return l.records.Swap(ctx, e)
}

func (l *ledger) delete(ctx context.Context, e cluster.Entry[cluster.Moved]) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	return l.records.Delete(ctx, e.Name, e.Revision)
}

// take wins a stored sandbox, whose record was read as e. Unless the error is nil or
// lost, giveBack must follow.
func (l *ledger) take(ctx context.Context, id, nodeID string, e cluster.Entry[cluster.Moved]) error {
	if err := l.put(tenure{ID: id, NodeID: nodeID, Phase: taking, Ref: e.Value.Ref}); err != nil {
		return err
	}
	_, err := l.swap(ctx, e, l.node)
	return err
}

// giveBack ends a taking. It first finishes the swap, which otherwise could still be on its way.
func (l *ledger) giveBack(ctx context.Context, t tenure) error {
	e, err := l.read(ctx, t.ID)
	if err == nil && e.Value.Ref == t.Ref && e.Value.Node == "" {
		e, err = l.swap(ctx, e, l.node)
	}
	if err == nil && e.Value.Node == l.node {
		_, err = l.swap(ctx, e, "")
	}
	if err != nil {
		return err
	}
	return l.remove(t.ID)
}

// register gives a sandbox that was started here a record that names this node. Were it
// made only as the sandbox left, a second try could bring back one that had ended since.
func (l *ledger) register(ctx context.Context, id, nodeID, tenant string) error {
	e, err := l.read(ctx, id)
	if err == nil && l.get(id).Phase == "" {
		err = l.put(tenure{ID: id, NodeID: nodeID, Phase: holding})
	}
	switch {
	case err != nil:
	case e.Revision == 0:
		e.Value.Tenant = tenant
		_, err = l.swap(ctx, e, l.node)
	case e.Value.Node != l.node:
		err = fmt.Errorf("its record %s does not name this node", e.Name)
	}
	return err
}

// handOver returns nil once the sandbox of a leaving is no longer this node's.
func (l *ledger) handOver(ctx context.Context, t tenure) error {
	e, err := l.read(ctx, t.ID)
	if err == nil && e.Value.Node == l.node {
		e.Value = t.Next
		_, err = l.swap(ctx, e, "")
	}
	return err
}

// release deletes the record of a sandbox that has ended here.
func (l *ledger) release(ctx context.Context, id string) error {
	e, err := l.read(ctx, id)
	if err == nil && e.Value.Node == l.node {
		err = l.delete(ctx, e)
	}
	return err
}

// gaveUp reports whether a sandbox is leaving, by the id that it has on a machine.
func (l *ledger) gaveUp(nodeID string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.tenures {
		if t.NodeID == nodeID && t.Phase == leaving {
			return true
		}
	}
	return false
}
