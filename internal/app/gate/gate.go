// Package gate is `sbxgate serve`: the one door for remote callers. It speaks E2B's
// API, to tenants that each have a key.
package gate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/daemon"
	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/builds"
	"github.com/sbxkit/sbxkit/internal/app/gate/control"
	"github.com/sbxkit/sbxkit/internal/app/gate/envd"
	"github.com/sbxkit/sbxkit/internal/app/gate/local"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
)

// Config says what a gateway serves, and where.
type Config struct {
	Host *host.Host
	Dirs home.Dirs
	// Wanted, if set, returns the templates to share and keep pools of.
	Wanted func() (*host.Wanted, error)
	// Allow, Store and PrivatePorts are as in service.Config.
	Allow        []string
	Store        string
	PrivatePorts bool
	// VMM and Kernel are for builds, and Kernel for reboots too.
	VMM, Kernel string

	Listen          string
	TLSCert, TLSKey string
	// Insecure allows plain HTTP beyond loopback.
	Insecure bool
	// Domain is what the names of guests' ports end in.
	Domain string
	// StatusAddress, if set, serves health and metrics.
	StatusAddress string
	// AuditLog is a file. The default is gateway.jsonl among the host's logs.
	AuditLog string
	Log      *slog.Logger
	// Listening, if set, is told the gateway's URL before the first request.
	Listening func(url string)
}

// Dir holds all that the gateway keeps.
func Dir(dirs home.Dirs) string { return filepath.Join(dirs.Data, "gate") }

// Keys returns the gateway's keys.
func Keys(dirs home.Dirs) tenant.Keys { return tenant.Keys{Dir: filepath.Join(Dir(dirs), "keys")} }

type gateway struct {
	Config
	keys    tenant.Keys
	service *service.Service
	pools   *daemon.Pools // or nil
	router  *api.Router
	metrics *prometheus.Registry
}

// Run serves until ctx ends. Its sandboxes run on, for the next gateway to serve.
func Run(ctx context.Context, config Config) error {
	g := &gateway{Config: config, keys: Keys(config.Dirs), metrics: prometheus.NewRegistry()}
	door, err := listen(config)
	if err != nil {
		return err
	}
	defer door.Close()
	if g.Domain == "" {
		g.Domain = fmt.Sprint("localhost:", door.Addr().(*net.TCPAddr).Port)
	}
	if err := os.MkdirAll(g.keys.Dir, 0o700); err != nil {
		return err
	}
	lock, err := flock.Open(Dir(g.Dirs), flock.TryExclusive)
	if errors.Is(err, flock.ErrHeld) {
		return fmt.Errorf("another gateway serves %s: stop it, or set SBX_HOME to another directory", Dir(g.Dirs))
	} else if err != nil {
		return err
	}
	defer lock.Close()
	audit, err := openAudit(config)
	if err != nil {
		return err
	}
	defer audit.Close()

	node := &local.Node{Host: g.Host, Dirs: g.Dirs, Kernel: g.Kernel, Log: g.Log}
	if g.Wanted != nil {
		if node.Pools, err = daemon.Follow(daemon.Config{Host: g.Host, Wanted: g.Wanted, Log: g.Log}); err != nil {
			return err
		}
		g.pools = node.Pools
		defer g.pools.Close()
	}
	g.service, err = service.Open(ctx, service.Config{
		Node: node, Dir: Dir(g.Dirs), Allow: g.Allow, Store: g.Store, Shared: node.Shared, PrivatePorts: g.PrivatePorts, Log: g.Log,
	})
	if err != nil {
		return err
	}
	g.router = api.NewRouter(g.keys, slog.New(slog.NewJSONHandler(audit, nil)), g.metrics)

	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	if err := g.mount(ctx); err != nil {
		return err
	}
	g.mountMCP()
	building := builds.Open(ctx, builds.Config{
		Service: g.service, Host: g.Host, Forget: node.Untag, Keys: g.keys, Dirs: g.Dirs, VMM: g.VMM, Kernel: g.Kernel, Log: g.Log,
	})
	building.Mount(g.router)
	background.Go(building.Wait)
	background.Go(func() { g.cleanUpLoop(ctx) })
	return g.serve(ctx, door)
}

// mount adds each protocol's routes. ctx ends when the gateway does.
func (g *gateway) mount(ctx context.Context) error {
	control.Mount(g.router, g.service, g.Domain)
	envd.Mount(ctx, g.router, g.service, g.PrivatePorts)
	return nil
}

func (g *gateway) cleanUpLoop(ctx context.Context) {
	tick := time.NewTicker(service.SampleInterval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		g.service.Poll(ctx)
		for id := range g.service.Uses() {
			// A directory of keys that is missing as a whole is a fault, not a removal.
			_, missing := os.Stat(g.keys.Dir)
			if _, err := g.keys.Find(id); errors.Is(err, tenant.ErrUnknown) && missing == nil {
				if err := g.service.Purge(ctx, id); err != nil {
					g.Log.Warn("cleaning up after a removed key", "error", err)
				}
			}
		}
	}
}
