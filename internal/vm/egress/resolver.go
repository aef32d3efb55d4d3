package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/miekg/dns"
)

// Resolver looks names up on the host.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
	// LookupRecords returns the answer to a query of any type.
	LookupRecords(ctx context.Context, name string, kind uint16) ([]dns.RR, error)
}

// hostResolver adds to net.Resolver, which knows only a few types of record.
type hostResolver struct {
	*net.Resolver
	config func() (*dns.ClientConfig, error)
}

func systemResolver() hostResolver {
	return hostResolver{net.DefaultResolver, func() (*dns.ClientConfig, error) { return dns.ClientConfigFromFile("/etc/resolv.conf") }}
}

func (r hostResolver) LookupRecords(ctx context.Context, name string, kind uint16) ([]dns.RR, error) {
	config, err := r.config()
	if err != nil {
		return nil, err
	}
	query := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
	err = errors.New("the host has no name server")
	for _, server := range config.Servers {
		var reply *dns.Msg
		switch reply, err = exchange(ctx, query, net.JoinHostPort(server, config.Port)); {
		case err != nil:
		case reply.Rcode == dns.RcodeSuccess:
			return reply.Answer, nil
		case reply.Rcode == dns.RcodeNameError:
			return nil, notFound(name)
		default:
			err = fmt.Errorf("%s answered %s", server, dns.RcodeToString[reply.Rcode])
		}
	}
	return nil, err
}

func exchange(ctx context.Context, query *dns.Msg, server string) (*dns.Msg, error) {
	reply, _, err := new(dns.Client).ExchangeContext(ctx, query, server)
	if reply != nil && reply.Truncated {
		reply, _, err = (&dns.Client{Net: "tcp"}).ExchangeContext(ctx, query, server)
	}
	return reply, err
}

func notFound(name string) error {
	return &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
}
