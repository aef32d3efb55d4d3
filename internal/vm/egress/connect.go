package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"time"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

const (
	connectTimeout = 30 * time.Second
	// fallbackDelay is how long one address is tried alone, as in RFC 8305.
	fallbackDelay = 300 * time.Millisecond

	httpPort  = 80
	httpsPort = 443
)

// permit is leave for one connection.
type permit struct {
	route // with only the targets that are allowed
	port  uint16
	// names are all that are allowed on this address and port. With byName, the
	// traffic must be for one of them.
	names  []string
	byName bool
	about  subject
}

// authorize decides on a connection to addr, which stands for routes.
func (g *gateway) authorize(routes []route, addr netip.Addr, port uint16) (permit, error) {
	if port == policy.AnyPort {
		return permit{}, g.enforce(subject{Protocol: "tcp", Address: addr.String()}, policy.Deny("0 is not a port"))
	}
	p := permit{port: port}
	var outcome policy.Verdict
	for i, r := range routes {
		narrowed, v := g.narrow(r, port)
		if i == 0 || v.Allowed && !outcome.Allowed {
			p.route, outcome = narrowed, v
		}
		if v.Allowed && r.name != "" {
			p.names = append(p.names, r.name)
		}
	}
	p.byName, p.about = outcome.ByName, subject{Protocol: "tcp", Name: p.name, Port: port}
	if addr.IsValid() {
		p.about.Address = addr.String()
	} else if len(routes[0].targets) > 0 {
		p.about.Address = routes[0].targets[0].String()
	}
	return p, g.enforce(p.about, outcome)
}

// narrow keeps the targets of r that are open on port.
func (g *gateway) narrow(r route, port uint16) (narrowed route, outcome policy.Verdict) {
	narrowed.name = r.name
	if len(r.targets) == 0 {
		return narrowed, g.rules().Decide(policy.Destination{Name: r.name, Port: port})
	}
	var refusal policy.Verdict
	for _, addr := range r.targets {
		v := g.rules().Decide(policy.Destination{Name: r.name, Addr: addr, Port: port})
		if !v.Allowed {
			refusal = v
			continue
		}
		narrowed.targets = append(narrowed.targets, addr)
		if !outcome.ByName {
			outcome = v
		}
	}
	if !outcome.Allowed || len(narrowed.targets) < len(r.targets) && g.proxied(r) {
		return narrowed, refusal
	}
	return narrowed, outcome
}

// upstream is the host's side of a connection.
type upstream struct {
	conn net.Conn
	// webProxy is set when conn leads to a proxy that takes whole HTTP requests,
	// and not to the server.
	webProxy *url.URL
}

func (g *gateway) connect(ctx context.Context, p permit) (upstream, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	proxy, err := g.proxyFor(p.route, p.port)
	if err != nil {
		return upstream{}, err
	}
	if proxy != nil {
		return g.connectThrough(ctx, proxy, p)
	}
	conn, err := g.dialAny(ctx, p.targets, p.port)
	return upstream{conn: conn}, err
}

// dialAny returns the first of targets to answer. The Dialer is given addresses,
// never the name, which might resolve to something else by now.
func (g *gateway) dialAny(ctx context.Context, targets []netip.Addr, port uint16) (net.Conn, error) {
	if len(targets) == 0 {
		return nil, errors.New("the host cannot resolve the name, and no proxy serves that port")
	}
	first := netip.AddrPortFrom(targets[0], port).String()
	if len(targets) == 1 {
		return g.Dialer.DialContext(ctx, "tcp", first)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type attempt struct {
		conn net.Conn
		err  error
	}
	results, firstFailed := make(chan attempt), make(chan struct{})
	done := make(chan struct{})
	defer close(done)
	report := func(conn net.Conn, err error) {
		select {
		case results <- attempt{conn, err}:
		case <-done:
			if err == nil {
				conn.Close()
			}
		}
	}
	go func() { report(g.Dialer.DialContext(ctx, "tcp", first)) }()
	go func() {
		select {
		case <-firstFailed:
		case <-time.After(fallbackDelay):
		case <-done:
			return
		}
		report(g.dialAny(ctx, targets[1:], port))
	}()
	early := <-results
	if early.err == nil {
		return early.conn, nil
	}
	close(firstFailed)
	if late := <-results; late.err == nil {
		return late.conn, nil
	}
	return nil, early.err
}
