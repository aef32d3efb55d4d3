package egress

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync/atomic"

	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// SetInjection replaces the rules by which headers are set. A connection that has
// been passing unread to one of their servers is reset, so that its client makes another.
func (c *Control) SetInjection(rules []inject.Rule, authorities inject.Authorities) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.injector.Set(rules, authorities)
	for f := range c.flows {
		if !f.intercepted && c.covers(f) {
			delete(c.flows, f)
			f.revoke("its requests now get a header")
		}
	}
}

// covers reports whether f is, or may turn out to be, for a server that gets a header.
func (c *Control) covers(f *flow) bool {
	names := f.named
	if len(names) == 0 {
		names = f.permit.names
	}
	return slices.ContainsFunc(names, func(name string) bool { return c.injector.Covers(name, f.permit.port) })
}

func (c *Control) intercepts(f *flow) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.intercepted = c.covers(f)
	return f.intercepted
}

// pass gives a connection to the injector if it is for one of its servers, and else to relay.
func (g *gateway) pass(ctx context.Context, guest guestConn, up upstream, f *flow) {
	if up.webProxy != nil || !g.Control.intercepts(f) {
		g.relay(guest, up, f)
		return
	}
	var seen bytes.Buffer
	client := bufio.NewReaderSize(io.TeeReader(guest, &seen), maxRequestLine)
	kind, _ := sniff(client) // relay meets the error again
	name := ""
	switch kind {
	case tlsProtocol:
		name, _ = readServerName(client)
		name, _ = policy.CanonicalName(name)
	case httpProtocol:
		name = HostName // anywhere else, the value would cross a network in the clear
	}
	replayed := replayedConn{guest, io.MultiReader(&seen, guest)}
	if !slices.Contains(f.permit.names, name) || !g.Control.injector.Covers(name, f.permit.port) || !g.Control.use(f, name) {
		g.Control.mu.Lock()
		f.intercepted = false
		g.Control.mu.Unlock()
		g.relay(replayed, up, f)
		return
	}
	defer guest.Close()
	defer up.conn.Close()
	about := f.permit.about
	if about.Protocol, about.Name = "http", name; kind == tlsProtocol {
		about.Protocol = "tls"
	}
	if g.enforce(about, policy.Verdict{Allowed: true, Reason: "its requests get an injected header"}) != nil {
		reset(guest)
		return
	}
	var used atomic.Bool
	g.Control.injector.Serve(ctx, replayed, inject.Server{
		Name: name, Port: f.permit.port, TLS: kind == tlsProtocol,
		Refused: func(reason string) { g.audit.admit(about, policy.Deny(reason[:min(len(reason), 512)])) },
		Dial: func(ctx context.Context) (net.Conn, error) {
			if !used.Swap(true) {
				return up.conn, nil
			}
			again, err := g.connect(ctx, f.permit)
			if err == nil && again.webProxy != nil {
				return nil, errors.Join(errTunnelRefused, again.conn.Close())
			}
			return again.conn, err
		},
	})
}

// replayedConn gives again what has been read of a connection.
type replayedConn struct {
	guestConn
	reader io.Reader
}

func (c replayedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
