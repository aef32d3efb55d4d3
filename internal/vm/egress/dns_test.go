package egress

import (
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"
)

const resolverAddress = "192.0.2.1:53"

func query(t *testing.T, conn net.Conn, name string, kind uint16) *dns.Msg {
	t.Helper()
	stream := &dns.Conn{Conn: conn}
	if err := stream.WriteMsg(new(dns.Msg).SetQuestion(name+".", kind)); err != nil {
		t.Fatal(err)
	}
	reply, err := stream.ReadMsg()
	if err != nil {
		t.Fatal(err)
	}
	return reply
}

func TestDNSOverTCPIsAsOverUDP(t *testing.T) {
	w := echoWorld()
	guest := newGuest(t, w.config(allow(HostName+":80", "api.example.com")))
	stream := guest.mustDial(resolverAddress)
	for _, name := range []string{HostName, "api.example.com", "other.example.com"} {
		udp, tcp := query(t, guest.udp(resolverAddress), name, dns.TypeA), query(t, stream, name, dns.TypeA)
		if udp.Id = tcp.Id; udp.String() != tcp.String() || (len(tcp.Answer) == 0) != (name == "other.example.com") {
			t.Errorf("over UDP:\n%v\nover TCP:\n%v", udp, tcp)
		}
		records := w.records(t)
		if a, b := records[len(records)-2], records[len(records)-1]; a.subject != b.subject || a.Reason != b.Reason || b.Name != name {
			t.Errorf("logged %+v, then %+v", a, b)
		}
	}
}

// nameServer serves a zone on loopback, and counts the queries that it gets.
func nameServer(t *testing.T, zone ...string) (Resolver, *atomic.Int64) {
	asked := new(atomic.Int64)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) {
		asked.Add(1)
		reply := new(dns.Msg).SetRcode(q, dns.RcodeNameError)
		for _, line := range zone {
			if r, _ := dns.NewRR(line); r.Header().Name == q.Question[0].Name {
				reply.Rcode, reply.Answer = dns.RcodeSuccess, append(reply.Answer, r)
			}
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	stream, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { stream.Close() })
	packets, err := net.ListenPacket("udp", stream.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { packets.Close() })
	go func() { _ = dns.ActivateAndServe(stream, nil, handler) }()
	go func() { _ = dns.ActivateAndServe(nil, packets, handler) }()
	host, port, _ := net.SplitHostPort(stream.Addr().String())
	return hostResolver{config: func() (*dns.ClientConfig, error) { return &dns.ClientConfig{Servers: []string{host}, Port: port}, nil }}, asked
}

func TestRecordsOfOtherTypes(t *testing.T) {
	zone := []string{
		`db.corp.test. 300 TXT "primary"`, `db.corp.test. 300 A 203.0.113.10`, `db.corp.test. 300 AAAA 2001:db8::1`,
		`db.corp.test. 300 CAA 0 issue "ca.test"`, `_db._tcp.db.corp.test. 300 SRV 1 2 5432 db.other.test.`,
	}
	for i := range 20 {
		zone = append(zone, fmt.Sprintf(`long.corp.test. 300 TXT "%d%s"`, i, strings.Repeat("x", 200)))
	}
	w := echoWorld()
	config := w.config(allow("*.corp.test"))
	resolver, asked := nameServer(t, zone...)
	config.Resolver = resolver
	guest := newGuest(t, config)
	ask := func(name string, kind uint16) *dns.Msg { return query(t, guest.udp(resolverAddress), name, kind) }

	if reply := ask("db.other.test", dns.TypeTXT); reply.Rcode != dns.RcodeRefused || asked.Load() != 0 {
		t.Errorf("a name that is not allowed was asked for %d times:\n%v", asked.Load(), reply)
	}
	for _, c := range []struct {
		name string
		kind uint16
		want string
	}{
		{"db.corp.test", dns.TypeTXT, `[db.corp.test. 5 IN TXT "primary"]`},
		{"db.corp.test", dns.TypeCAA, `[db.corp.test. 5 IN CAA 0 issue "ca.test"]`},
		{"_db._tcp.db.corp.test", dns.TypeSRV, `[_db._tcp.db.corp.test. 5 IN SRV 1 2 5432 db.other.test.]`},
		{"db.corp.test", dns.TypeAAAA, `[]`},
	} {
		if got := strings.ReplaceAll(fmt.Sprint(ask(c.name, c.kind).Answer), "\t", " "); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
	if reply := ask("gone.corp.test", dns.TypeTXT); reply.Rcode != dns.RcodeNameError {
		t.Errorf("a missing name:\n%v", reply)
	}
	whole := query(t, guest.mustDial(resolverAddress), "long.corp.test", dns.TypeTXT)
	if cut := ask("long.corp.test", dns.TypeTXT); !cut.Truncated || len(whole.Answer) != 20 {
		t.Errorf("truncated over UDP: %v; %d records over TCP", cut.Truncated, len(whole.Answer))
	}
	if _, err := guest.dial("203.0.113.10:5432"); err == nil {
		t.Error("an address that came with other records is open")
	}
}
