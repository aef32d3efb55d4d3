package egress

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

const (
	dnsPort = 53
	// answerTTL is short, in seconds, because answers freeze into snapshots.
	answerTTL = 5
	maxQuery  = 1232
	// dnsIdle ends a TCP connection on which nothing is asked.
	dnsIdle = 10 * time.Second
)

// serveDNS answers datagrams on conn until it is closed.
func (g *gateway) serveDNS(ctx context.Context, conn net.PacketConn) {
	var running sync.WaitGroup
	defer running.Wait()
	buf := make([]byte, maxQuery)
	for {
		n, from, err := conn.ReadFrom(buf)
		if err != nil {
			return
		}
		query := slices.Clone(buf[:n])
		g.lookups <- struct{}{}
		running.Go(func() {
			defer func() { <-g.lookups }()
			for _, reply := range g.answerDatagram(ctx, query) {
				_, _ = conn.WriteTo(reply, from) // the guest asks again
			}
		})
	}
}

// answerDatagram returns the datagrams that reply to one.
func (g *gateway) answerDatagram(ctx context.Context, datagram []byte) (replies [][]byte) {
	var query dns.Msg
	if query.Unpack(datagram) != nil || query.Response {
		return nil
	}
	reply, size := g.answer(ctx, &query), dns.MinMsgSize
	if options := query.IsEdns0(); options != nil {
		size = min(int(options.UDPSize()), maxQuery)
	}
	reply.Truncate(size)
	codes := []int{reply.Rcode}
	if reply.Rcode == dns.RcodeRefused {
		// musl ignores REFUSED and would wait out its time-out. It takes the second.
		codes = append(codes, dns.RcodeNameError)
	}
	for _, reply.Rcode = range codes {
		if packed, err := reply.Pack(); err == nil {
			replies = append(replies, packed)
		}
	}
	return replies
}

// serveDNSStream answers the queries of one TCP connection.
func (g *gateway) serveDNSStream(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	for stream := (&dns.Conn{Conn: conn}); ; {
		_ = conn.SetDeadline(time.Now().Add(dnsIdle + lookupTimeout)) // the read reports a closed one
		query, err := stream.ReadMsg()
		if err != nil || query.Response {
			return
		}
		g.lookups <- struct{}{}
		reply := g.answer(ctx, query)
		<-g.lookups
		if reply.Truncate(dns.MaxMsgSize); stream.WriteMsg(reply) != nil {
			return
		}
	}
}

func (g *gateway) answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if len(query.Question) == 0 || query.Opcode != dns.OpcodeQuery {
		reply.Rcode = dns.RcodeFormatError
		return reply
	}
	var err error
	reply.Answer, err = g.records(ctx, query.Question[0])
	switch dnsErr, _ := errors.AsType[*net.DNSError](err); {
	case err == nil:
	case errors.Is(err, ErrDenied):
		reply.Rcode = dns.RcodeRefused
	case dnsErr != nil && dnsErr.IsNotFound:
		reply.Rcode = dns.RcodeNameError
	default:
		reply.Rcode = dns.RcodeServerFailure
	}
	return reply
}

func (g *gateway) records(ctx context.Context, q dns.Question) (records []dns.RR, err error) {
	if name, ok := policy.CanonicalName(q.Name); ok && (q.Qtype != dns.TypeA || q.Qclass != dns.ClassINET) {
		return g.otherRecords(ctx, name, q)
	}
	r, err := g.lookup(ctx, q.Name)
	if err != nil {
		return nil, err
	}
	for _, addr := range g.names.publish(r, g.proxied(r)) {
		header := dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: answerTTL}
		records = append(records, &dns.A{Hdr: header, A: addr.AsSlice()})
	}
	return records, nil
}

// withheld reports the types of which a guest gets no records. It has no IPv6,
// and the hints in service bindings would lead it to QUIC and to TLS whose
// server name is hidden, both of which are refused.
func withheld(kind uint16) bool {
	return slices.Contains([]uint16{dns.TypeAAAA, dns.TypeSVCB, dns.TypeHTTPS, dns.TypeANY, dns.TypeAXFR, dns.TypeIXFR}, kind)
}

// otherRecords passes on what is not an address, and so opens nothing.
func (g *gateway) otherRecords(ctx context.Context, name string, q dns.Question) ([]dns.RR, error) {
	err := g.enforce(subject{Protocol: "dns", Name: name}, g.rules().Decide(policy.Destination{Name: name}))
	if err != nil || name == HostName || q.Qclass != dns.ClassINET || withheld(q.Qtype) {
		return nil, err
	}
	records, err := ask(ctx, g, name, func(ctx context.Context) ([]dns.RR, error) {
		return g.Resolver.LookupRecords(ctx, name, q.Qtype)
	})
	records = slices.DeleteFunc(records, func(r dns.RR) bool {
		return r.Header().Rrtype != q.Qtype && r.Header().Rrtype != dns.TypeCNAME
	})
	for _, r := range records {
		r.Header().Ttl = min(r.Header().Ttl, answerTTL)
	}
	return records, err
}
