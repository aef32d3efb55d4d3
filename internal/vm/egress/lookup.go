package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

const (
	lookupTimeout = 10 * time.Second
	// quickLookupTimeout bounds look-ups that we can do without.
	quickLookupTimeout = 2 * time.Second
	maxLookups         = 64 // at once
)

// lookup resolves a name for the guest, and keeps the addresses that it may reach.
// A name that is not allowed never reaches the resolver, so DNS carries nothing out.
func (g *gateway) lookup(ctx context.Context, text string) (route, error) {
	name, ok := policy.CanonicalName(text)
	if !ok {
		return route{}, g.enforce(subject{Protocol: "dns", Name: text}, policy.Deny("not a host name"))
	}
	about := subject{Protocol: "dns", Name: name}
	if err := g.enforce(about, g.rules().Decide(policy.Destination{Name: name})); err != nil {
		return route{}, fmt.Errorf("%s: %w", name, err)
	}
	if name == HostName {
		return hostRoute(), nil
	}
	addrs, err := g.resolve(ctx, name)
	if err != nil {
		return route{}, err
	}
	r := route{name: name}
	var refusal error
	for _, addr := range addrs {
		if v := g.rules().Decide(policy.Destination{Name: name, Addr: addr}); v.Allowed {
			r.targets = append(r.targets, addr)
		} else {
			about.Address = addr.String()
			refusal = fmt.Errorf("%s is %s: %w", name, addr, g.enforce(about, v))
		}
	}
	// A proxy picks the address itself, so all of them must pass.
	if refusal != nil && (len(r.targets) == 0 || g.proxied(r)) {
		return route{}, refusal
	}
	return r, nil
}

func (g *gateway) resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	return ask(ctx, g, name, func(ctx context.Context) ([]netip.Addr, error) {
		addrs, err := g.Resolver.LookupNetIP(ctx, "ip", name)
		if err == nil && len(addrs) == 0 {
			err = notFound(name)
		}
		return limitAnswers(addrs), err
	})
}

// ask bounds a question to the host's resolver. For a name that can be left to a
// proxy, a failure gives neither answers nor an error.
func ask[T any](ctx context.Context, g *gateway, name string, question func(context.Context) ([]T, error)) ([]T, error) {
	// A name with no dot would be completed by the proxy's search list, unseen.
	optional := g.proxied(route{name: name}) && strings.Contains(name, ".")
	timeout := lookupTimeout
	if optional {
		if g.silentResolver.Load() {
			return nil, nil
		}
		timeout = quickLookupTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answers, err := question(ctx)
	if err == nil {
		g.resolverAnswered.Store(true)
		return answers, nil
	}
	if !optional {
		return nil, err
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && !g.resolverAnswered.Load() {
		g.silentResolver.Store(true)
	}
	return nil, nil
}

func limitAnswers(addrs []netip.Addr) (kept []netip.Addr) {
	count := map[bool]int{}
	for _, addr := range addrs {
		addr = addr.Unmap()
		if count[addr.Is4()]++; count[addr.Is4()] <= maxAnswers {
			kept = append(kept, addr)
		}
	}
	return kept
}

// enforce records v, and returns an error unless the guest may go ahead.
func (g *gateway) enforce(s subject, v policy.Verdict) error {
	switch {
	case g.audit.admit(s, v):
		return nil
	case v.Allowed:
		return fmt.Errorf("%w: the audit log cannot record it", ErrDenied)
	}
	return fmt.Errorf("%w: %s", ErrDenied, v.Reason)
}

// routesTo says what the guest means by an address.
func (g *gateway) routesTo(ctx context.Context, addr netip.Addr) []route {
	routes := g.names.routesTo(addr)
	if len(routes) == 0 && !policy.Forbidden(addr) {
		g.recall.Do(func() { g.lookUpListedNames(ctx) })
		routes = g.names.routesTo(addr)
	}
	if len(routes) == 0 {
		return []route{{targets: []netip.Addr{addr}}}
	}
	return routes
}

// lookUpListedNames serves a restored guest that still holds an address which it
// looked up before its snapshot, from a resolver that is gone.
func (g *gateway) lookUpListedNames(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, quickLookupTimeout)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(maxLookups)
	for _, listed := range g.rules().Names() {
		if ctx.Err() != nil {
			continue
		}
		group.Go(func() error {
			r, err := g.lookup(ctx, listed)
			if err == nil {
				g.names.publish(r, g.proxied(r))
			}
			return err
		})
	}
	_ = group.Wait() // a name that fails opens nothing
}
