package service

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Network narrows the operator's ceiling. The zero Network is all of it.
type Network struct {
	// Deny holds addresses and ranges. A range of all addresses denies names too.
	Deny []string `json:"deny,omitempty"`
	// Allow holds entries of an allowlist, to which Deny does not apply.
	Allow []string `json:"allow,omitempty"`
	// Headers are set on the requests to each host, outside the guest.
	Headers map[string]map[string]string `json:"headers,omitempty"`
}

// grant gives a caller's entries a form in which they can only take away.
func (s *Service) grant(opts *sandbox.StartOptions, n Network) error {
	opts.Allow = append([]string{}, s.config.Allow...) // never nil, which would keep an earlier list
	narrowing := policy.Narrow(n.Deny, n.Allow)
	if err := (policy.Policy{Allow: narrowing}).Validate(); err != nil {
		return invalidf("the network's rules: %v", err)
	}
	if len(opts.Allow) > 0 {
		opts.Allow = append(opts.Allow, narrowing...)
	}
	opts.Inject = []sandbox.Injection{}
	for host, headers := range n.Headers {
		for name, value := range headers { // a value, and never a file or a command of the host's
			opts.Inject = append(opts.Inject, sandbox.Injection{Host: host, Header: name, From: sandbox.Secret{Value: append([]byte{}, value...)}})
		}
	}
	return nil
}

func (s *Service) regrant(ctx context.Context, guest Guest, n Network) error {
	var opts sandbox.StartOptions
	if err := s.grant(&opts, n); err != nil {
		return err
	}
	return guest.Update(ctx, sandbox.Update{Revoke: granted(guest), Allow: opts.Allow, Inject: opts.Inject})
}

// restrict holds a running sandbox to the ceiling, or failing that closes its network.
// It leaves the headers, since setting those waits for the guest, which could refuse.
func (s *Service) restrict(ctx context.Context, guest Guest, n Network) error {
	var opts sandbox.StartOptions
	err := s.grant(&opts, n)
	if err == nil {
		err = guest.Update(ctx, sandbox.Update{Revoke: granted(guest), Allow: opts.Allow})
	}
	if err != nil {
		return errors.Join(err, guest.Update(ctx, sandbox.Update{Revoke: granted(guest)}))
	}
	return nil
}

func granted(guest Guest) []string {
	return slices.CompactFunc(slices.Sorted(slices.Values(guest.Info().Allow)), strings.EqualFold)
}

// SetNetwork replaces a running sandbox's rules.
func (s *Service) SetNetwork(ctx context.Context, t *tenant.Tenant, id string, n Network) error {
	return s.change(ctx, t, id, func(ctx context.Context, e *entry, box Sandbox) error {
		if err := s.regrant(ctx, box.Guest, n); err != nil {
			return err
		}
		box.Network = n
		return s.keep(e, box.Record, false)
	})
}
