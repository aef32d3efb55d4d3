// Package egress is a guest's whole network: a TCP/IP stack and a DNS server in
// a host process, which opens a connection only where a Policy allows it. The
// guest sends nothing but frames, so root inside it can lift no limit.
package egress

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/net/http/httpproxy"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// Policy says what a guest may reach.
type Policy = policy.Policy

// HostName is how a guest names the host's loopback.
const HostName = policy.HostName

// ErrDenied means that the Policy refused a destination.
var ErrDenied = errors.New("refused by the network policy")

// Dialer opens the host's side of a connection. *net.Dialer is one.
type Dialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// Config is one guest's network. The zero Config refuses everything.
type Config struct {
	Policy Policy
	// Audit, when set, gets a line of JSON for each decision, in one Write.
	// While it fails, nothing is allowed.
	Audit io.Writer
	// Sandbox names the guest in the audit log.
	Sandbox string
	// Control, when set, replaces the policy later on and counts the traffic.
	Control *Control
	// Confine, when set, is called before the guest's first frame is parsed.
	Confine func()

	// Dialer and Resolver default to the host's.
	Dialer   Dialer
	Resolver Resolver
	// Proxy returns the proxy for a URL, or nil for none. The default follows
	// HTTP_PROXY, HTTPS_PROXY and NO_PROXY.
	Proxy func(*url.URL) (*url.URL, error)
}

// gateway applies a Config to the look-ups and connections of one guest.
type gateway struct {
	Config
	audit *auditLog
	names nameTable
	// lookups has a slot for each query that is being answered.
	lookups chan struct{}

	recall sync.Once
	// silentResolver is set when the host's resolver, which has never answered,
	// times out on a name that a proxy serves. Later names do not wait for it.
	silentResolver, resolverAnswered atomic.Bool
}

func newGateway(config Config) (*gateway, error) {
	rules, err := config.Policy.Compile()
	if err != nil {
		return nil, err
	}
	config.Control = cmp.Or(config.Control, new(Control))
	config.Control.rules.CompareAndSwap(nil, rules)
	if config.Dialer == nil {
		config.Dialer = &net.Dialer{}
	}
	if config.Resolver == nil {
		config.Resolver = systemResolver()
	}
	if config.Proxy == nil {
		config.Proxy = httpproxy.FromEnvironment().ProxyFunc()
	}
	audit := &auditLog{out: config.Audit, sandbox: config.Sandbox, budget: auditBudget}
	return &gateway{Config: config, audit: audit, lookups: make(chan struct{}, maxLookups)}, nil
}

func (g *gateway) rules() *policy.Rules { return g.Control.rules.Load() }

// Serve is the network at the far end of link, which carries Ethernet frames,
// each behind its length in two big-endian bytes. It costs next to nothing until
// the first frame comes. When link ends or ctx does, it closes link and every
// connection, and returns nil.
func Serve(ctx context.Context, link io.ReadWriteCloser, config Config) error {
	defer link.Close()
	if err := config.Policy.Validate(); err != nil {
		return err
	}
	if config.Control != nil {
		link = countedLink{link, config.Control}
	}
	stop := context.AfterFunc(ctx, func() { link.Close() })
	defer stop()
	frames := bufio.NewReader(link)
	_, err := frames.Peek(1)
	if err == nil {
		var g *gateway
		if g, err = newGateway(config); err != nil {
			return err
		}
		if config.Confine != nil {
			config.Confine()
		}
		err = g.serve(ctx, frames, link)
	}
	if ctx.Err() != nil || errors.Is(err, io.EOF) {
		return nil
	}
	return fmt.Errorf("serving the guest's network: %w", err)
}

// Dial connects the host itself to address, as a guest with this Config could.
// It is for what a build fetches on a guest's behalf. Errors of policy wrap
// ErrDenied.
func Dial(ctx context.Context, config Config, address string) (net.Conn, error) {
	g, err := newGateway(config)
	if err != nil {
		return nil, err
	}
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("%s has no valid port", address)
	}
	r, err := g.routeToHost(ctx, host)
	if err != nil {
		return nil, err
	}
	pass, err := g.authorize([]route{r}, netip.Addr{}, uint16(port))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", address, err)
	}
	up, err := g.connect(ctx, pass)
	if err != nil {
		return nil, err
	}
	if up.webProxy == nil {
		return up.conn, nil
	}
	// Requests must be rewritten for the proxy, as a guest's are.
	near, far := net.Pipe()
	go g.relay(far, up, &flow{permit: pass})
	return near, nil
}

func (g *gateway) routeToHost(ctx context.Context, host string) (route, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return route{targets: []netip.Addr{addr}}, nil
	}
	return g.lookup(ctx, host)
}
