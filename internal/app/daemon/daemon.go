// Package daemon is `sbxpull serve`: it keeps warm pools of a node's templates,
// and serves them and their sandboxes over HTTP. It stores nothing. Supervisors
// own the sandboxes, so a daemon that starts finds the claimed ones as they were.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

const (
	// DefaultInterval is how often tags are resolved again.
	DefaultInterval = time.Minute
	// drainTimeout is how long requests get to finish when the daemon stops.
	drainTimeout = 10 * time.Second
)

// Config says what a daemon serves, and where.
type Config struct {
	Host *host.Host
	// Wanted returns the templates to keep. It is called at every refresh.
	Wanted   func() (*host.Wanted, error)
	Interval time.Duration
	// Lazy lets a pool fill before its template is whole on the host.
	Lazy bool

	Socket string
	// StatusAddress, if set, serves health, readiness and metrics over TCP.
	StatusAddress string
	Log           *slog.Logger
}

type daemon struct {
	Config
	pools  *poolSet
	claims claimTimes
}

// Run serves until ctx ends. It then stops the warm sandboxes, and leaves the
// claimed ones running.
func Run(ctx context.Context, config Config) error {
	wanted, err := config.Wanted()
	if err != nil {
		return err
	}
	config.Interval = cmp.Or(config.Interval, DefaultInterval)
	d := &daemon{Config: config, pools: newPoolSet(config)}
	socket, err := listenForOwner(d.Socket)
	if err != nil {
		return err
	}
	defer socket.release()
	api := newServer(d.routes())
	servers := map[*http.Server]func() error{api: func() error { return socket.serve(api, d.Log) }}
	if d.StatusAddress != "" {
		status, err := net.Listen("tcp", d.StatusAddress)
		if err != nil {
			return fmt.Errorf("listening for status requests: %w", err)
		}
		server := newServer(d.statusRoutes())
		servers[server] = func() error { return server.Serve(status) }
		d.Log.Info(fmt.Sprintf("status on http://%s", status.Addr()))
	}
	d.adopt()
	defer d.pools.close()
	if err := d.pools.apply(wanted); err != nil {
		return err
	}

	running, stop := context.WithCancelCause(ctx)
	var serving sync.WaitGroup
	for server, serve := range servers {
		serving.Go(func() { stop(serve()) })
		serving.Go(func() { drain(running, server) })
	}
	serving.Go(func() { d.pools.keepWanted(running) })
	d.Log.Info("listening on " + d.Socket)
	notifySystemd("READY=1")
	d.reloadLoop(running)
	stop(nil)
	serving.Wait()
	if ctx.Err() != nil {
		return nil // being asked to stop is the good end
	}
	return fmt.Errorf("serving: %w", context.Cause(running))
}

func newServer(routes []route) *http.Server {
	return &http.Server{Handler: newHandler(routes), ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute}
}

func drain(ctx context.Context, server *http.Server) {
	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if errors.Is(server.Shutdown(ctx), context.DeadlineExceeded) {
		_ = server.Close() // its listener is closed already
	}
}

// adopt cleans up after dead supervisors, as any listing does, and says what is left.
func (d *daemon) adopt() {
	counts, err := d.countSandboxes()
	if err != nil {
		d.Log.Warn("listing sandboxes", "error", err)
	} else if n := counts[host.StateRunning]; n > 0 {
		d.Log.Info(fmt.Sprintf("sandboxes adopted: %d", n))
	}
}

func (d *daemon) countSandboxes() (map[host.State]int, error) {
	all, err := d.Host.Sandboxes()
	counts := map[host.State]int{}
	for _, info := range all {
		counts[info.State]++
	}
	return counts, err
}

// reloadLoop follows the list of templates until ctx ends. Each pool follows its own tag.
func (d *daemon) reloadLoop(ctx context.Context) {
	for pace.Sleep(ctx, d.Interval) == nil {
		if err := d.reload(); err != nil {
			d.Log.Warn("keeping the last good list of templates", "error", err)
		}
		if _, err := d.countSandboxes(); err != nil {
			d.Log.Warn("cleaning up", "error", err)
		}
	}
}

func (d *daemon) reload() error {
	wanted, err := d.Wanted()
	if err != nil {
		return err
	}
	return d.pools.apply(wanted)
}
