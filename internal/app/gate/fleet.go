package gate

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/builds"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/fleet"
	"github.com/sbxkit/sbxkit/internal/app/gate/rollout"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// Fleet is what every process of a fleet is given.
type Fleet struct {
	Cluster *cluster.Cluster
	// Secrets is the directory of cluster's files.
	Secrets string
}

// NodeConfig describes one node. Its Config needs no Host.
type NodeConfig struct {
	Config
	Fleet
	// Name is that of its machine in Kubernetes.
	Name string
	// Advertise is where gateways reach it. The default is the address that it listens on.
	Advertise    string
	Options      host.Options
	DrainTimeout time.Duration
}

// fleetKeys is a copy, apart from the keys of a gateway on its own, which it would replace.
func fleetKeys(c Config) tenant.Keys {
	return tenant.Keys{Dir: filepath.Join(Dir(c.Dirs), "fleet-keys")}
}

// RunFront passes callers' requests to a fleet's nodes, until ctx ends.
func RunFront(ctx context.Context, config Config, f Fleet) error {
	g, err := open(ctx, config, fleetKeys(config))
	defer g.close()
	if err != nil {
		return err
	}
	front, err := fleet.OpenFront(g.ctx, f.Cluster, g.keys, f.Secrets)
	if err != nil {
		return err
	}
	if err := cluster.MirrorKeys(g.ctx, f.Cluster, g.keys); err != nil {
		return err
	}
	front.Mount(g.router)
	g.background.Go(func() { front.Run(g.ctx) })
	g.background.Go(func() {
		rollout.Control(g.ctx, rollout.Config{Cluster: f.Cluster, Members: front.Members(), Resolve: rollout.InStores(g.Dirs, g.Log)})
	})
	return g.serve(g.router)
}

// RunNode serves a fleet's gateways until ctx ends, and then drains.
func RunNode(ctx context.Context, c NodeConfig) error {
	mutual, err := fleet.NodeTLS(c.Secrets)
	if err != nil {
		return err
	}
	c.Insecure, c.Domain = true, cmp.Or(c.Domain, "localhost:3000") // its door gets TLS below
	g, err := open(context.WithoutCancel(ctx), c.Config, fleetKeys(c.Config))
	defer g.close()
	if err != nil {
		return err
	}
	if err := g.keepRecordsAs("node"); err != nil {
		return err
	}
	g.door.tls, g.https = mutual, !strings.HasPrefix(c.Domain, "localhost")
	started := context.AfterFunc(ctx, g.cancel)
	node, err := g.join(c)
	if !started() || err != nil {
		return err
	}
	g.background.Go(func() {
		// The node serves on while it drains, so that calls follow their sandboxes.
		running, cancel := context.WithCancel(g.ctx)
		defer context.AfterFunc(ctx, cancel)()
		if node.Run(running); g.ctx.Err() == nil {
			g.unready.Store(true)
			node.Stop(g.ctx)
			g.cancel()
		}
	})
	return g.serve(node.Handler(g.router))
}

func (g *gateway) join(c NodeConfig) (*fleet.Node, error) {
	address := cmp.Or(c.Advertise, g.door.Addr().String())
	if name, _, err := net.SplitHostPort(address); err != nil || name == "" || net.ParseIP(name).IsUnspecified() {
		return nil, errkind.Invalid(fmt.Errorf("gateways cannot reach this node at %q: give --advertise HOST:PORT", address))
	}
	settings, err := config.Load(g.Dirs)
	if err != nil {
		return nil, err
	}
	profile, err := platform.HostProfile(g.Dirs)
	if err != nil {
		return nil, err
	}
	if g.Host, err = host.Open(c.Options); err != nil {
		return nil, err
	}
	own, signer, err := g.openOwn(c)
	if err != nil {
		return nil, err
	}
	if err := cluster.MirrorKeys(g.ctx, c.Cluster, g.keys); err != nil {
		return nil, err
	}
	membership, err := cluster.Join(g.ctx, c.Cluster, c.Name, func(m *cluster.Member) {
		m.Address, m.Profile, m.Room = address, profile, g.room()
		m.AllowEmulated, m.AllowOtherHost = c.Options.AllowEmulated || settings.AllowEmulated, settings.AllowOtherHost
		m.Draining = true // until the node is open, and says otherwise
	})
	if err != nil {
		return nil, err
	}
	pools, err := rollout.Follow(g.ctx, membership, g.Host)
	if err != nil {
		return nil, err
	}
	shared, sandboxes := g.machine(g.Host), g.settings()
	shared.Pools, sandboxes.Shared, g.pools, g.closers = pools, pools.Shared, pools.Statuses, append(g.closers, pools.Close)
	node, err := fleet.OpenNode(g.ctx, fleet.NodeConfig{
		Membership: membership, Shared: shared, Own: g.machine(own), Service: sandboxes,
		Secrets: c.Secrets, Registry: settings.Registry(g.Dirs, g.Log), DrainTimeout: c.DrainTimeout, Log: g.Log,
	})
	if err != nil {
		return nil, err
	}
	g.service = node.Sandboxes()
	g.mount(builds.Config{Forget: g.machine(own).Untag, Signer: signer, Pull: func(ctx context.Context, ref string) (*host.Template, error) {
		if node.Owns(ref) {
			return own.Pull(ctx, ref)
		}
		return g.Host.Pull(ctx, ref)
	}})
	membership.PublishSoon()
	return node, nil
}

// openOwn returns this machine as it is for what nodes store: it takes only what the fleet signed.
func (g *gateway) openOwn(c NodeConfig) (*host.Host, *sign.PrivateKey, error) {
	signer, err := sign.LoadPrivateKey(filepath.Join(c.Secrets, cluster.SignFile), nil)
	if err != nil {
		return nil, nil, errkind.Invalid(fmt.Errorf("reading the key that signs snapshots from --secrets: %w", err))
	}
	public, err := signer.Public().Encode()
	if err != nil {
		return nil, nil, err
	}
	c.Options.Keys = []string{filepath.Join(Dir(g.Dirs), "fleet.pub")}
	if err := atomicfile.WriteUnflushed(c.Options.Keys[0], public); err != nil {
		return nil, nil, err
	}
	own, err := host.Open(c.Options)
	return own, signer, err
}

func (g *gateway) room() cluster.Room {
	room, err := g.Host.Room()
	return cluster.Room{Memory: room.Memory.Free, Full: err != nil || !room.Fits(1, 0)}
}
