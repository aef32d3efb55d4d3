package egress

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/net/dns/dnsmessage"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func FuzzDNSQuery(f *testing.F) {
	f.Add(question("api.example.com", dnsmessage.TypeA))
	f.Add(question("other.example.com", dnsmessage.TypeAAAA))
	f.Add(bytes.Replace(question("api.example.com", dnsmessage.TypeA), []byte("\x03api\x07"), []byte("\x0bapi."), 1))
	g, _ := newGateway(echoWorld().config(allow("api.example.com")))
	g.audit.out = nil
	f.Fuzz(func(t *testing.T, query []byte) {
		w := echoWorld()
		g.Resolver = w
		// A reply repeats its question. A label there may hold a dot, which the second parser refuses.
		var asked dns.Msg
		dotted := asked.Unpack(query) == nil && len(asked.Question) > 0 && strings.Contains(asked.Question[0].Name, `\.`)
		for _, reply := range g.answerDatagram(t.Context(), query) {
			err := new(dns.Msg).Unpack(reply)
			if err == nil && !dotted {
				err = new(dnsmessage.Message).Unpack(reply)
			}
			if err != nil || len(reply) > maxQuery {
				t.Fatalf("a reply of %d bytes: %v", len(reply), err)
			}
		}
		if lookups, _ := w.asked(); len(lookups) > 0 && (dotted || lookups[0] != "api.example.com") {
			t.Fatalf("looked up %q", lookups)
		}
	})
}

// sinkConn collects what a server would receive.
type sinkConn struct {
	net.Conn
	received *bytes.Buffer
}

func (c sinkConn) Write(p []byte) (int, error) { return c.received.Write(p) }

func FuzzClientStream(f *testing.F) {
	const good = "api.example.com"
	f.Add(clientHello(good))
	f.Add(get(good) + "POST / HTTP/1.1\r\nHost: " + good + "\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n" + get("b.example"))
	g, _ := newGateway(Config{Policy: allow(good), Dialer: &world{}, Resolver: &world{}})
	f.Fuzz(func(t *testing.T, sent string) {
		var received bytes.Buffer
		limit := &io.LimitedReader{R: strings.NewReader(sent), N: int64(len(sent))}
		declined := make(chan bool)
		close(declined)
		in := inspector{
			gateway: g, flow: &flow{permit: permit{port: httpPort, names: []string{good}, byName: true}}, switched: declined,
			up: upstream{conn: sinkConn{received: &received}}, limit: limit, client: bufio.NewReaderSize(limit, maxRequestLine),
		}
		_ = in.forward()
		if name, _ := readServerName(bytes.NewReader(received.Bytes())); name != "" && !in.allows(name) {
			t.Fatalf("the server was greeted as %q", name)
		}
		for server := bufio.NewReader(&received); ; {
			request, err := http.ReadRequest(server)
			if err != nil {
				return
			}
			if !in.allows((&url.URL{Host: request.Host}).Hostname()) {
				t.Fatalf("the server was asked for %q", request.Host)
			}
			if _, err := io.Copy(io.Discard, request.Body); err != nil {
				return
			}
		}
	})
}

func ipFrame(protocol tcpip.TransportProtocolNumber, to string, body []byte) []byte {
	ip := append(make(header.IPv4, header.IPv4MinimumSize), body...)
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip)), TTL: 64, Protocol: uint8(protocol),
		SrcAddr: tcpip.AddrFrom4(wire.GuestIP), DstAddr: tcpip.AddrFrom4(netip.MustParseAddr(to).As4()),
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return framed(append(append(make([]byte, 12), 0x08, 0x00), ip...))
}

func FuzzFrames(f *testing.F) {
	syn := make(header.TCP, header.TCPMinimumSize)
	syn.Encode(&header.TCPFields{SrcPort: 1000, DstPort: 80, DataOffset: header.TCPMinimumSize, Flags: header.TCPFlagSyn})
	query := question("api.example.com", dnsmessage.TypeA)
	f.Add(ipFrame(header.TCPProtocolNumber, "203.0.113.10", syn))
	f.Add(ipFrame(header.UDPProtocolNumber, "192.0.2.1", append([]byte{3, 232, 0, 53, 0, byte(8 + len(query)), 0, 0}, query...)))
	f.Add(ipFrame(header.ICMPv4ProtocolNumber, "203.0.113.10", []byte{8, 0, 0, 0, 0, 0, 0, 0}))
	f.Fuzz(func(t *testing.T, frames []byte) {
		w := echoWorld()
		_ = Serve(t.Context(), struct {
			io.ReadCloser
			io.Writer
		}{io.NopCloser(bytes.NewReader(frames)), io.Discard}, w.config(Policy{}))
		if lookups, dials := w.asked(); len(lookups)+len(dials) > 0 {
			t.Fatalf("with nothing allowed, looked up %q and dialled %q", lookups, dials)
		}
	})
}
