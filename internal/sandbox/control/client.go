package control

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Client reaches one supervisor. It is safe for concurrent use.
type Client struct {
	dirs    home.Dirs
	id, dir string
	exited  <-chan struct{} // nil unless this process started it

	mu     sync.Mutex
	record state.Record
	tether *tether
}

// Open returns a client of the sandbox that state.Find finds.
func Open(dirs home.Dirs, id string) (*Client, error) {
	r, err := state.Find(dirs, id)
	if err != nil {
		return nil, err
	}
	if r.State == sandbox.StatePaused {
		r.Dir = filepath.Join(dirs.Sandboxes(), r.ID) // where it will run again
	}
	return &Client{dirs: dirs, id: r.ID, dir: r.Dir, record: r}, nil
}

// Info describes the sandbox as this client last saw it.
func (c *Client) Info() sandbox.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record.Info
}

// Driver describes the sandbox's VMM.
func (c *Client) Driver() vmm.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record.Driver
}

// Source names the sandbox's template by digest, if it runs on the cache's files.
func (c *Client) Source() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record.Source
}

// Guest reaches the agent. Commands and copies get the sandbox's environment,
// user and working directory where they name none. Pass errors to Explain.
func (c *Client) Guest() *guest.Client {
	return guest.NewClient(func(_ context.Context, request []byte) (wire.Conn, error) {
		// A supervisor would drop a field that it does not know, and checks the agent itself.
		if err := c.require(wire.Needs(request)...); err != nil {
			return nil, err
		}
		conn, err := c.dial()
		if err != nil {
			return nil, err
		}
		if err := wire.NewMessages(conn).Send(KindGuest, request); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	})
}

func (c *Client) dial() (*net.UnixConn, error) {
	conn, err := unixsock.Dial(filepath.Join(c.dir, state.SocketFile))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, wire.ErrClosed
	}
	return conn, err
}

func (c *Client) ask(ctx context.Context, r Request, result any) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	conn, err := c.dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return exchange(ctx, conn, r, result)
}

// exchange sends its request even if ctx has ended.
func exchange(ctx context.Context, conn net.Conn, r Request, result any) error {
	m := wire.NewMessages(conn)
	_ = conn.SetWriteDeadline(time.Now().Add(stopTimeout))
	err := Send(m, KindRequest, r)
	_ = conn.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err == nil {
		err = Receive(m, wire.KindDone, result)
	}
	return outcome(ctx, err)
}

// outcome tells the supervisor's own answer from a connection that ended.
func outcome(ctx context.Context, err error) error {
	switch {
	case err == nil || answered(err):
		return err
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return wire.ErrClosed
}

// update makes a request that changes the sandbox's Info.
func (c *Client) update(ctx context.Context, r Request) (state.Record, error) {
	var info state.Record
	if err := c.ask(ctx, r, &info); err != nil {
		return info, c.Explain(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.record = info
	return info, nil
}

// Claim makes a warm sandbox ready for one user. If it fails, the sandbox is stopped.
func (c *Client) Claim(ctx context.Context, options sandbox.StartOptions, cachedTag bool) error {
	_, err := c.update(ctx, Request{Method: MethodClaim, Options: options, CachedTag: cachedTag})
	if err != nil {
		c.cutTether()
	}
	return err
}

// Forward opens a port, and returns it with the address that it got.
func (c *Client) Forward(ctx context.Context, port sandbox.Port) (sandbox.Port, error) {
	info, err := c.update(ctx, Request{Method: MethodForward, Port: port})
	if err != nil {
		return sandbox.Port{}, err
	}
	return info.Ports[len(info.Ports)-1], nil
}

// SetTTL stops the sandbox after ttl from now, or with zero, never.
func (c *Client) SetTTL(ctx context.Context, ttl time.Duration) error {
	_, err := c.update(ctx, Request{Method: MethodTTL, TTL: ttl})
	return err
}

// Update changes the sandbox. u is bound.
func (c *Client) Update(ctx context.Context, u sandbox.Update) error {
	needs := []string{MethodUpdate}
	if u.Inject != nil {
		needs = append(needs, canInject)
	}
	if err := c.require(needs...); err != nil {
		return err
	}
	_, err := c.update(ctx, Request{Method: MethodUpdate, Update: u})
	return err
}

// Stats returns what the sandbox uses.
func (c *Client) Stats(ctx context.Context) (stats sandbox.Stats, err error) {
	if err = c.require(MethodStats); err == nil {
		err = c.Explain(c.ask(ctx, Request{Method: MethodStats}, &stats))
	}
	return stats, err
}

// Config returns the config of the sandbox's template.
func (c *Client) Config(ctx context.Context) (*snapshotfmt.Config, error) {
	var config *snapshotfmt.Config
	err := c.ask(ctx, Request{Method: MethodConfig}, &config)
	return config, c.Explain(err)
}

// Console returns the end of the guest's console, as the guest wrote it.
func (c *Client) Console(ctx context.Context) ([]byte, error) {
	var console []byte
	err := c.ask(ctx, Request{Method: MethodConsole}, &console)
	return console, c.Explain(err)
}
