// Package local runs a gateway's sandboxes on its own machine.
package local

import (
	"context"
	"log/slog"
	"path"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/sandbox/reboot"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Pools finds the pool of a template, or nil.
type Pools interface{ Find(registry.Ref) *host.Pool }

// Node is a service.Node.
type Node struct {
	Host *host.Host
	Dirs home.Dirs
	// Pools may be nil.
	Pools Pools
	// Kernel is the source of the kernel that sandboxes reboot on, as a build takes it.
	Kernel string
	Log    *slog.Logger

	configs sync.Map // by digest
}

var _ service.Node = (*Node)(nil)

// Shared finds a wanted template by the last part of its name, with or without its tag.
func Shared(wanted []registry.Ref, name string) (string, bool) {
	found := ""
	for _, ref := range wanted {
		short := path.Base(ref.Name())
		if name == short+":"+ref.Tag || name == short && (found == "" || ref.Tag == "latest") {
			found = ref.String()
		}
	}
	return found, found != ""
}

func (n *Node) pool(ref string) *host.Pool {
	parsed, err := registry.ParseRef(ref)
	if err != nil || n.Pools == nil {
		return nil
	}
	return n.Pools.Find(parsed)
}

// Describe reads each version's config once, so that a claim does not wait for it.
func (n *Node) Describe(ctx context.Context, ref string) (_ *snapshotfmt.Config, err error) {
	var version string
	if pool := n.pool(ref); pool != nil {
		version = pool.Status().Digest
	}
	if version == "" {
		if version, err = n.Host.Resolve(ctx, ref, host.StartOptions{}); err != nil {
			return nil, err
		}
	}
	if known, ok := n.configs.Load(version); ok {
		return known.(*snapshotfmt.Config), nil
	}
	parsed, _ := registry.ParseRef(ref) // it has resolved
	template, err := n.Host.Pull(ctx, parsed.WithDigest(digest.Digest(version)).String())
	if err != nil {
		return nil, err
	}
	n.configs.Store(version, template.Config)
	return template.Config, nil
}

// guest keeps a nil sandbox from becoming an interface that is not nil.
func guest(s *host.Sandbox, err error) (service.Guest, error) {
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Start takes a sandbox from the template's pool, if it has one.
func (n *Node) Start(ctx context.Context, ref string, opts sandbox.StartOptions) (service.Guest, error) {
	if pool := n.pool(ref); pool != nil {
		return guest(pool.Claim(ctx, opts))
	}
	return guest(n.Host.Start(ctx, ref, opts))
}

// Find implements service.Node.
func (n *Node) Find(_ context.Context, id string) (service.Guest, error) {
	return guest(n.Host.Sandbox(id))
}

// List implements service.Node.
func (n *Node) List(context.Context) ([]sandbox.Info, error) { return n.Host.Sandboxes() }

// Fork implements service.Node.
func (n *Node) Fork(ctx context.Context, id string, opts []sandbox.StartOptions) (guests []service.Guest, _ error) {
	parent, err := n.Host.Sandbox(id)
	if err != nil {
		return nil, err
	}
	forks, err := parent.ForkEach(ctx, opts)
	for _, fork := range forks {
		guests = append(guests, fork)
	}
	return guests, err
}

// Resume implements service.Node.
func (n *Node) Resume(ctx context.Context, id string, opts sandbox.StartOptions) (service.Guest, error) {
	return guest(n.Host.Resume(ctx, id, opts))
}

// Reboot implements service.Node.
func (n *Node) Reboot(ctx context.Context, id string) error {
	settings, err := config.Load(n.Dirs)
	if err != nil {
		return err
	}
	k, err := kernel.LoadVia(ctx, n.Kernel, n.Dirs.Kernels(), settings.Images(n.Dirs, n.Log), n.Log)
	if err != nil {
		return err
	}
	return reboot.Paused(ctx, n.Dirs, id, k)
}
