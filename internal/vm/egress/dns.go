package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

const (
	dnsPort = 53
	// answerTTL is short, in seconds, because answers freeze into snapshots.
	answerTTL = 5
	maxQuery  = 1232
)

// serveDNS answers queries on conn until it is closed.
func (g *gateway) serveDNS(ctx context.Context, conn net.PacketConn) {
	var running sync.WaitGroup
	defer running.Wait()
	slots := make(chan struct{}, maxLookups)
	buf := make([]byte, maxQuery)
	for {
		n, from, err := conn.ReadFrom(buf)
		if err != nil {
			return
		}
		query := slices.Clone(buf[:n])
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			for _, reply := range g.answer(ctx, query) {
				_, _ = conn.WriteTo(reply, from) // the guest asks again
			}
		})
	}
}

// answer returns the datagrams that reply to a query.
func (g *gateway) answer(ctx context.Context, query []byte) (replies [][]byte) {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, Response: true, OpCode: header.OpCode,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}
	send := func(code dnsmessage.RCode) {
		reply.RCode = code
		if packed, err := reply.Pack(); err == nil {
			replies = append(replies, packed)
		}
	}
	question, err := parser.Question()
	if err != nil || header.OpCode != 0 {
		send(dnsmessage.RCodeFormatError)
		return replies
	}
	reply.Questions = []dnsmessage.Question{question}
	addrs, err := g.addressesFor(ctx, question)
	for _, addr := range addrs {
		reply.Answers = append(reply.Answers, dnsmessage.Resource{
			Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: answerTTL},
			Body:   &dnsmessage.AResource{A: addr.As4()},
		})
	}
	dnsErr, _ := errors.AsType[*net.DNSError](err)
	switch {
	case err == nil:
		send(dnsmessage.RCodeSuccess)
	case errors.Is(err, ErrDenied):
		// musl ignores REFUSED and would wait out its time-out. It takes the second.
		send(dnsmessage.RCodeRefused)
		send(dnsmessage.RCodeNameError)
	case dnsErr != nil && dnsErr.IsNotFound:
		send(dnsmessage.RCodeNameError)
	default:
		send(dnsmessage.RCodeServerFailure)
	}
	return replies
}

// addressesFor gives an allowed name no records but IPv4 addresses.
func (g *gateway) addressesFor(ctx context.Context, q dnsmessage.Question) ([]netip.Addr, error) {
	name, ok := policy.CanonicalName(q.Name.String())
	if ok && (q.Type != dnsmessage.TypeA || q.Class != dnsmessage.ClassINET) {
		return nil, g.enforce(subject{Protocol: "dns", Name: name}, g.rules.Decide(policy.Destination{Name: name}))
	}
	r, err := g.lookup(ctx, q.Name.String())
	if err != nil {
		return nil, err
	}
	return g.names.publish(r, g.proxied(r)), nil
}
