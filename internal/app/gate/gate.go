// Package gate is `sbxgate serve`: the one door for remote callers. It speaks E2B's
// API, to tenants that each have a key.
package gate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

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
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/pace"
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
	// AuditLog is a file, or - for standard output. The default is gateway.jsonl among the host's logs.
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
	door    *door
	keys    tenant.Keys
	router  *api.Router
	metrics *prometheus.Registry
	// https says that callers use TLS.
	https bool
	// service is nil where other machines have the sandboxes. pools may be nil.
	service *service.Service
	pools   func() []host.PoolStatus

	// ctx lasts until close.
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup
	closers    []func()
	// unready fails the probe of a process that is stopping.
	unready atomic.Bool
}

// open takes the gateway's address and directory. The caller closes the result, also after an error.
func open(ctx context.Context, config Config, keys tenant.Keys) (g *gateway, err error) {
	g = &gateway{Config: config, keys: keys, metrics: prometheus.NewRegistry()}
	g.https = g.TLSCert != "" || g.Insecure // the second is for a proxy that has TLS
	g.ctx, g.cancel = context.WithCancel(ctx)
	if g.door, err = listen(config); err != nil {
		return g, err
	}
	g.closeLater(g.door)
	if g.Domain == "" {
		g.Domain = fmt.Sprint("localhost:", g.door.Addr().(*net.TCPAddr).Port)
	}
	if err := os.MkdirAll(g.keys.Dir, 0o700); err != nil {
		return g, err
	}
	lock, err := flock.Open(Dir(g.Dirs), flock.TryExclusive)
	if errors.Is(err, flock.ErrHeld) {
		return g, fmt.Errorf("another gateway serves %s: stop it, or set SBX_HOME to another directory", Dir(g.Dirs))
	} else if err != nil {
		return g, err
	}
	g.closeLater(lock)
	audit, err := openAudit(config)
	if err != nil {
		return g, err
	}
	g.closeLater(audit)
	g.router = api.NewRouter(g.keys, slog.New(slog.NewJSONHandler(audit, nil)), g.metrics)
	return g, nil
}

// keepRecordsAs refuses the sandboxes that the other command left here. Each knows
// only its own keys, and ends the sandboxes of a key that it does not know.
func (g *gateway) keepRecordsAs(command string) error {
	path := filepath.Join(Dir(g.Dirs), "command")
	last, _ := os.ReadFile(path) // there is none at first
	if len(last) > 0 && string(last) != command && service.HasSandboxes(Dir(g.Dirs)) {
		return errkind.Invalid(fmt.Errorf("%s has sandboxes of `sbxgate %s`, whose keys `sbxgate %s` lacks: kill them through that first, or set SBX_HOME to another directory", Dir(g.Dirs), last, command))
	}
	return atomicfile.WriteUnflushed(path, []byte(command))
}

func (g *gateway) closeLater(c io.Closer) { g.closers = append(g.closers, func() { c.Close() }) }

func (g *gateway) close() {
	g.cancel()
	g.background.Wait()
	for _, closer := range slices.Backward(g.closers) {
		closer()
	}
}

// Run serves until ctx ends. Its sandboxes run on, for the next gateway to serve.
func Run(ctx context.Context, config Config) error {
	g, err := open(ctx, config, Keys(config.Dirs))
	defer g.close()
	if err != nil {
		return err
	}
	if err := g.keepRecordsAs("serve"); err != nil {
		return err
	}
	node, settings := g.machine(g.Host), g.settings()
	if settings.Node = node; g.Wanted != nil {
		pools, err := daemon.Follow(daemon.Config{Host: g.Host, Wanted: g.Wanted, Log: g.Log})
		if err != nil {
			return err
		}
		node.Pools, g.pools, g.closers = pools, pools.Statuses, append(g.closers, pools.Close)
		settings.Shared = func(name string) (string, bool) { return local.Shared(pools.Refs(), name) }
	}
	if g.service, err = service.Open(ctx, settings); err != nil {
		return err
	}
	g.mount(builds.Config{Pull: g.Host.Pull, Forget: node.Untag})
	return g.serve(g.router)
}

func (g *gateway) machine(h *host.Host) *local.Node {
	return &local.Node{Host: h, Dirs: g.Dirs, Kernel: g.Kernel, Log: g.Log}
}

func (g *gateway) settings() service.Config {
	return service.Config{Dir: Dir(g.Dirs), Allow: g.Allow, Store: g.Store, PrivatePorts: g.PrivatePorts, Log: g.Log}
}

// mount adds each protocol's routes to the service.
func (g *gateway) mount(b builds.Config) {
	control.Mount(g.router, g.service, g.Domain)
	envd.Mount(g.ctx, g.router, g.service, g.PrivatePorts)
	g.mountMCP()
	b.Service, b.Room, b.Keys, b.Dirs, b.VMM, b.Kernel, b.Log = g.service, g.Host.Room, g.keys, g.Dirs, g.VMM, g.Kernel, g.Log
	building := builds.Open(g.ctx, b)
	building.Mount(g.router)
	g.background.Go(building.Wait)
	g.background.Go(func() { g.cleanUpLoop(g.ctx) })
}

func (g *gateway) cleanUpLoop(ctx context.Context) {
	for pace.Sleep(ctx, service.SampleInterval) == nil {
		g.service.Poll(ctx)
		for id := range g.service.Uses() {
			// A directory of keys that is missing as a whole is a fault, not a removal.
			_, missing := os.Stat(g.keys.Dir)
			if _, err := g.keys.Find(id); errors.Is(err, tenant.ErrUnknown) && missing == nil {
				g.Log.Info("ending what the removed key " + id + " had")
				if err := g.service.Purge(ctx, id); err != nil {
					g.Log.Warn("cleaning up after a removed key", "error", err)
				}
			}
		}
	}
}
