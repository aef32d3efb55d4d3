package fleet

import (
	"context"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Machine runs sandboxes.
type Machine interface {
	service.Node
	// Fetch downloads a template or a stored sandbox.
	Fetch(ctx context.Context, ref string) error
	// Capture describes a sandbox that is paused.
	Capture(id string) (*capture.Capture, error)
	// Platform is what a node must accept to resume a sandbox.
	Platform(ctx context.Context, id string) (snapshotfmt.Platform, error)
}

// NodeConfig describes one node.
type NodeConfig struct {
	Membership *cluster.Membership
	// Shared runs the operator's templates, and trusts the operator's keys. Own is the
	// same machine for what nodes have stored, and trusts the fleet's key.
	Shared, Own Machine
	// Service lacks what makes it part of a fleet.
	Service service.Config
	// Secrets is the directory of cluster's files.
	Secrets  string
	Registry registry.Options
	// DrainTimeout is how long Stop may take.
	DrainTimeout time.Duration
	Log          *slog.Logger
}

// Node is a service.Node whose sandboxes can move.
type Node struct {
	NodeConfig
	service *service.Service
	catalog *catalog
	ledger  *ledger
	vault   *vault
	traffic traffic
	// stored has a *storedGuest, by the id that it has on a machine, while calls for it are served here.
	stored sync.Map
	// stopping is set for good, and claims are refused from then on, as on a cordoned node.
	stopping atomic.Bool
	// parked has the ids on this machine of the sandboxes that a stop could not move.
	parked sync.Map
	// admitting and draining are each done by one at a time.
	admitting, draining sync.Mutex
}

// OpenNode takes over what an earlier process left. Its views last until ctx ends.
func OpenNode(ctx context.Context, config NodeConfig) (_ *Node, err error) {
	n, member := &Node{NodeConfig: config}, config.Membership
	if n.vault, err = openVault(n.Service.Store, filepath.Join(n.Secrets, cluster.SealFile), n.Registry); err != nil {
		return nil, err
	}
	if n.ledger, err = openLedger(filepath.Join(n.Service.Dir, "moves"), member.Name, member.Moved); err != nil {
		return nil, err
	}
	if n.catalog, err = watchCatalog(ctx, member.Cluster); err != nil {
		return nil, err
	}
	n.catalog.describe = n.Describe
	n.Service.Node, n.Service.Catalog, n.Service.IDSuffix, n.Service.SignKey = n, n.catalog, cluster.Tag(member.Name), filepath.Join(n.Secrets, cluster.SignFile)
	n.Service.NoStore = errNoStore
	if n.service, err = service.Open(ctx, n.Service); err != nil {
		return nil, err
	}
	member.Describe(n.describe)
	return n, nil
}

// Sandboxes returns the service that the node's routes are to use.
func (n *Node) Sandboxes() *service.Service { return n.service }

func (n *Node) describe(m *cluster.Member) {
	m.Draining, m.Uses, m.Room.Running = n.stopping.Load(), map[string]cluster.Use{}, 0
	for id, use := range n.service.SandboxUses() {
		m.Uses[id] = cluster.Use{Running: use.Running, Paused: use.Paused, Memory: use.Memory}
		m.Room.Running += use.Running
	}
	m.Drained = n.closed() && len(m.Uses) == 0
}

func (n *Node) closed() bool { return n.stopping.Load() || n.Membership.Cordoned() }

// Owns reports whether a node stored ref, so that the fleet's key is the one to trust.
func (n *Node) Owns(ref string) bool { return strings.HasPrefix(ref, n.vault.root+"/sbxgate-") }

func (n *Node) machine(ref string) Machine {
	if n.Owns(ref) {
		return n.Own
	}
	return n.Shared
}

// machineOf is for a sandbox that may need more of its template.
func (n *Node) machineOf(ctx context.Context, id string) Machine {
	if guest, err := n.Shared.Find(ctx, id); err == nil {
		return n.machine(guest.Info().Template)
	}
	return n.Shared
}

// Describe implements service.Node.
func (n *Node) Describe(ctx context.Context, ref string) (*snapshotfmt.Config, error) {
	config, err := n.machine(ref).Describe(ctx, ref)
	return config, conclude(ctx, declined, err)
}

// Start implements service.Node.
func (n *Node) Start(ctx context.Context, ref string, opts sandbox.StartOptions) (service.Guest, error) {
	if n.closed() {
		return nil, conclude(ctx, declined, errNoRoom)
	}
	guest, err := n.machine(ref).Start(ctx, ref, opts)
	return guest, conclude(ctx, declined, err)
}

// Find looks among the stored first, which a sandbox leaves only when it runs here.
func (n *Node) Find(ctx context.Context, id string) (service.Guest, error) {
	if s := n.findStored(id); s != nil {
		return s, nil
	}
	guest, err := n.Shared.Find(ctx, id)
	if err == nil && n.Owns(guest.Info().Template) {
		return n.Own.Find(ctx, id)
	}
	return guest, err
}

// List implements service.Node.
func (n *Node) List(ctx context.Context) ([]sandbox.Info, error) { return n.Shared.List(ctx) }

// Fork implements service.Node.
func (n *Node) Fork(ctx context.Context, id string, opts []sandbox.StartOptions) ([]service.Guest, error) {
	if n.closed() {
		return nil, errNoRoom
	}
	return n.machineOf(ctx, id).Fork(ctx, id, opts)
}

// Resume goes on in a drain, for the sandboxes that wait their turn, and those that a cordon leaves.
func (n *Node) Resume(ctx context.Context, id string, opts sandbox.StartOptions) (service.Guest, error) {
	if s := n.findStored(id); s != nil {
		return s.resume(ctx, opts)
	}
	if _, parked := n.parked.Load(id); parked {
		return nil, errStopping
	} else if n.ledger.gaveUp(id) {
		return nil, conclude(ctx, moved, errMoving)
	}
	return n.machineOf(ctx, id).Resume(ctx, id, opts)
}

// Reboot implements service.Node.
func (n *Node) Reboot(ctx context.Context, id string) error {
	if s := n.findStored(id); s != nil {
		if _, err := s.bring(ctx); err != nil {
			return err
		}
	} else if n.ledger.gaveUp(id) {
		return conclude(ctx, moved, errMoving)
	}
	return n.Shared.Reboot(ctx, id)
}

// PausedSize implements service.Node.
func (n *Node) PausedSize(ctx context.Context, id string) int64 { return n.Shared.PausedSize(ctx, id) }

// RemoveTemplate implements service.Node.
func (n *Node) RemoveTemplate(ctx context.Context, ref string) error {
	return n.Own.RemoveTemplate(ctx, ref)
}
