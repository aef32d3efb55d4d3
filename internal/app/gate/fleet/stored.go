package fleet

import (
	"context"
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/sandbox"
)

// storedGuest is a sandbox that lies in the store. Any node may describe it, and only
// one wins the right to resume or end it.
type storedGuest struct {
	// Guest is nil: a service calls its other methods only on a sandbox that runs.
	service.Guest
	sealed
	node  *Node
	entry cluster.Entry[cluster.Moved]
}

func (n *Node) findStored(nodeID string) *storedGuest {
	found, _ := n.stored.Load(nodeID)
	s, _ := found.(*storedGuest)
	return s
}

// admit lets the service answer for a stored sandbox, until dismiss.
func (n *Node) admit(ctx context.Context, id string) error {
	if _, err := n.service.Lookup(id); err == nil {
		return nil
	}
	e, err := n.ledger.read(ctx, id)
	switch {
	case err != nil || e.Revision == 0:
		return err
	case e.Value.Node != "":
		return conclude(ctx, moved, errMoving)
	}
	s := &storedGuest{node: n, entry: e}
	if s.sealed, err = n.vault.get(ctx, e.Value.Ref); err != nil {
		return conclude(ctx, declined, err)
	} else if s.Record.ID != id {
		return errors.New("the record at " + e.Value.Ref + " is another sandbox's")
	}
	n.admitting.Lock()
	defer n.admitting.Unlock()
	if _, err := n.service.Lookup(id); err == nil {
		return nil
	}
	n.stored.Store(s.Record.NodeID, s)
	if err = n.service.Admit(s.Record); err != nil {
		n.stored.Delete(s.Record.NodeID)
	}
	return conclude(ctx, declined, err)
}

// dismiss forgets a sandbox that is still in the store when the last call for it has ended.
func (n *Node) dismiss(id string) {
	n.stored.Range(func(nodeID, s any) bool {
		if s.(*storedGuest).Record.ID == id {
			n.service.Forget(id)
			n.stored.Delete(nodeID)
		}
		return true
	})
}

func (s *storedGuest) Info() sandbox.Info {
	return sandbox.Info{ID: s.Record.NodeID, State: sandbox.StatePaused, Paused: s.Paused}
}

func (s *storedGuest) Update(context.Context, sandbox.Update) error { return sandbox.ErrPaused }

func (s *storedGuest) Stop(ctx context.Context) error {
	err := s.node.discard(ctx, s.entry)
	if lost(err) {
		return conclude(ctx, moved, errMoving)
	}
	return err
}

func (s *storedGuest) Snapshot(ctx context.Context, opts sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	guest, err := s.bring(ctx)
	if err != nil {
		return sandbox.Snapshot{}, err
	}
	return guest.Snapshot(ctx, opts)
}

// bring makes it a sandbox that is paused on this node. It runs for a moment, with no network.
func (s *storedGuest) bring(ctx context.Context) (service.Guest, error) {
	guest, err := s.resume(ctx, sandbox.StartOptions{TTL: time.Minute, OnTTL: sandbox.OnTTLPause})
	if err == nil {
		_, err = guest.Pause(ctx, sandbox.SnapshotOptions{})
	}
	if err != nil {
		return nil, err
	}
	return s.node.Find(ctx, s.Record.NodeID)
}

func (s *storedGuest) resume(ctx context.Context, opts sandbox.StartOptions) (service.Guest, error) {
	n, id := s.node, s.Record.ID
	if n.closed() {
		return nil, conclude(ctx, declined, errNoRoom)
	}
	// A node that dies in the download, which is the longest part, holds nothing.
	if err := n.Own.Fetch(ctx, s.Ref); err != nil {
		return nil, conclude(ctx, declined, err)
	}
	defer n.ledger.lock(id)()
	if err := n.settle(ctx, id); err != nil {
		return nil, conclude(ctx, declined, err)
	}
	err := n.ledger.take(ctx, id, s.Record.NodeID, s.entry)
	if lost(err) {
		_ = n.settle(ctx, id) // or else later
		return nil, conclude(ctx, moved, errMoving)
	}
	var guest service.Guest
	if err == nil {
		guest, err = n.Own.Resume(capture.WithAuthorities(ctx, s.Authorities), s.Ref, opts)
	}
	if err != nil {
		return nil, conclude(ctx, declined, errors.Join(err, n.settle(ctx, id)))
	}
	n.stored.Delete(s.Record.NodeID)
	if err := n.settle(ctx, id); err != nil {
		n.Log.Warn("noting the arrival of "+s.Record.NodeID, "error", err)
	}
	return guest, nil
}

// discard ends a stored sandbox, unless a node has won it since e was read.
func (n *Node) discard(ctx context.Context, e cluster.Entry[cluster.Moved]) error {
	if err := n.ledger.delete(ctx, e); err != nil {
		return err
	}
	n.unstore(ctx, e.Value.Ref)
	return nil
}

func (n *Node) unstore(ctx context.Context, ref string) {
	if err := n.vault.remove(ctx, ref); err != nil {
		n.Log.Warn(ref+" is not needed, and is left in the store", "error", err)
	}
}

// settle finishes whatever a sandbox's tenure has begun. The caller has its lock.
func (n *Node) settle(ctx context.Context, id string) error {
	t := n.ledger.get(id)
	_, unknown := n.service.Lookup(id)
	served := unknown == nil && n.findStored(t.NodeID) == nil
	switch {
	case t.Phase == "", t.Phase == holding && served:
		return nil
	case t.Phase == taking && served:
		t.Phase = holding
		return n.ledger.put(t)
	case t.Phase == leaving:
		if err := n.ledger.handOver(ctx, t); err != nil {
			return err
		}
	}
	// Whatever is left of it here goes before anyone else can have it, or this node again.
	guest, err := n.Shared.Find(ctx, t.NodeID)
	if err == nil {
		err = guest.Stop(ctx)
	}
	if err != nil && !errors.Is(err, sandbox.ErrNoSandbox) {
		return err
	}
	switch t.Phase {
	case taking:
		return n.ledger.giveBack(ctx, t)
	case leaving:
		n.service.Forget(id)
	case holding:
		if err := n.ledger.release(ctx, id); err != nil {
			return err
		}
	}
	n.unstore(ctx, t.Ref)
	return n.ledger.remove(id)
}

// Settle finishes what a crash or the API server's absence cut short, and deletes
// the records of moved sandboxes that have ended.
func (n *Node) Settle(ctx context.Context) (err error) {
	for _, id := range n.ledger.ids() {
		unlock := n.ledger.lock(id)
		err = errors.Join(err, n.settle(ctx, id))
		unlock()
	}
	return err
}
