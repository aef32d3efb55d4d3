package egress

import (
	"io"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// Control changes and measures a network while it is served. The zero Control is
// ready for use, before Serve too, and one may outlive several calls of Serve.
type Control struct {
	rules          atomic.Pointer[policy.Rules]
	received, sent atomic.Int64
	injector       inject.Injector

	mu    sync.Mutex
	flows map[*flow]struct{}
}

// SetPolicy replaces the Config's Policy, and resets the open connections that p
// would not allow. If p is malformed, nothing changes.
func (c *Control) SetPolicy(p Policy) error {
	rules, err := p.Compile()
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rules.Store(rules)
	for f := range c.flows {
		c.check(f)
	}
	return nil
}

// Traffic is how many bytes the guest has received and sent, headers included.
func (c *Control) Traffic() (received, sent int64) { return c.received.Load(), c.sent.Load() }

// flow is a connection that lasts only while the rules allow it.
type flow struct {
	permit permit
	// named are the names that its TLS or HTTP traffic has been for.
	named  []string
	revoke func(reason string)
	// intercepted is set while it may be the injector's.
	intercepted bool
}

// add also checks f, since the rules may have changed since its permit was given.
func (c *Control) add(f *flow) (remove func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flows == nil {
		c.flows = map[*flow]struct{}{}
	}
	c.flows[f] = struct{}{}
	c.check(f)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.flows, f)
	}
}

// use notes that f carries traffic for name, and reports whether it still may.
func (c *Control) use(f *flow, name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(f.named, name) {
		f.named = append(f.named, name)
	}
	return f.refusal(c.rules.Load()) == ""
}

func (c *Control) check(f *flow) {
	if reason := f.refusal(c.rules.Load()); reason != "" {
		delete(c.flows, f)
		f.revoke(reason)
	}
}

// refusal says why rules forbid f, or is empty.
func (f *flow) refusal(rules *policy.Rules) string {
	names, targets := f.named, f.permit.targets
	if len(names) == 0 {
		names = []string{f.permit.name}
	}
	if len(targets) == 0 {
		targets = []netip.Addr{{}}
	}
	for _, name := range names {
		for _, addr := range targets {
			switch v := rules.Decide(policy.Destination{Name: name, Addr: addr, Port: f.permit.port}); {
			case !v.Allowed:
				return v.Reason
			case v.ByName && !f.permit.byName:
				return "only a name opens it now, and its traffic was not checked for one"
			}
		}
	}
	return ""
}

// countedLink adds what crosses a link to a Control's totals.
type countedLink struct {
	io.ReadWriteCloser
	control *Control
}

func (l countedLink) Read(p []byte) (int, error) {
	n, err := l.ReadWriteCloser.Read(p)
	l.control.sent.Add(int64(n))
	return n, err
}

func (l countedLink) Write(p []byte) (int, error) {
	n, err := l.ReadWriteCloser.Write(p)
	l.control.received.Add(int64(n))
	return n, err
}
