package egress

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/dns/dnsmessage"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/link/ethernet"
	"gvisor.dev/gvisor/pkg/tcpip/network/arp"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const patience = 30 * time.Second

// world is everything outside the host, in memory. It records what it is asked
// and holds no socket, so no test can reach a network, whatever the policy does.
type world struct {
	names   map[string][]string
	servers map[string]func(net.Conn) // by "address:port"; "*" serves the rest
	proxy   string

	mu      sync.Mutex
	lookups []string
	dials   []string
	audit   bytes.Buffer
}

func (w *world) config(policy Policy) Config {
	return Config{Policy: policy, Audit: w, Sandbox: "box", Dialer: w, Resolver: w, Proxy: func(*url.URL) (*url.URL, error) {
		if w.proxy == "" {
			return nil, nil
		}
		return url.Parse(w.proxy)
	}}
}

func (w *world) LookupNetIP(_ context.Context, _, host string) (addrs []netip.Addr, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lookups = append(w.lookups, host)
	for _, text := range w.names[host] {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	if addrs == nil {
		return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	return addrs, nil
}

func (w *world) LookupRecords(_ context.Context, name string, _ uint16) ([]dns.RR, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lookups = append(w.lookups, name)
	return nil, nil
}

func (w *world) DialContext(_ context.Context, _, address string) (net.Conn, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dials = append(w.dials, address)
	serve := w.servers[address]
	if serve == nil {
		serve = w.servers["*"]
	}
	if serve == nil {
		return nil, errors.New("connection refused")
	}
	near, far := duplex()
	go func() {
		defer far.Close()
		serve(far)
	}()
	return near, nil
}

func (w *world) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.audit.Write(p)
}

func (w *world) asked() (lookups, dials []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.lookups), slices.Clone(w.dials)
}

func (w *world) records(t *testing.T) (records []record) {
	t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	for line := range bytes.Lines(w.audit.Bytes()) {
		var r record
		if err := json.Unmarshal(line, &r); err != nil {
			t.Fatalf("audit line %q: %v", line, err)
		}
		records = append(records, r)
	}
	return records
}

// pipeConn is an in-memory connection that can half-close.
type pipeConn struct {
	net.Conn // for reading
	out      net.Conn
}

func duplex() (a, b net.Conn) {
	aIn, bOut := net.Pipe()
	bIn, aOut := net.Pipe()
	return pipeConn{aIn, aOut}, pipeConn{bIn, bOut}
}

func (c pipeConn) Write(p []byte) (int, error) { return c.out.Write(p) }
func (c pipeConn) CloseWrite() error           { return c.out.Close() }
func (c pipeConn) Close() error                { return errors.Join(c.out.Close(), c.Conn.Close()) }

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// testGuest is a second network stack in the guest's place. It starts with no
// neighbour entry, so it also needs ARP.
type testGuest struct {
	t     testing.TB
	stack *stack.Stack
	stop  func()
}

func newGuest(t testing.TB, config Config) *testGuest {
	t.Helper()
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, arp.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	device := channel.New(4096, wire.MaxFrame, tcpip.LinkAddress(wire.GuestMAC[:]))
	address := tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: tcpip.AddressWithPrefix{Address: tcpip.AddrFrom4(wire.GuestIP), PrefixLen: wire.PrefixLength}}
	for _, err := range []tcpip.Error{s.CreateNIC(nic, ethernet.New(device)), s.AddProtocolAddress(nic, address, stack.AddressProperties{})} {
		if err != nil {
			t.Fatal(err)
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, Gateway: tcpip.AddrFrom4(wire.GatewayIP), NIC: nic}})

	near, far := net.Pipe()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := Serve(ctx, far, config); err != nil {
			t.Errorf("Serve: %v", err)
		}
	})
	running.Go(func() { sendFrames(ctx, device, near) })
	running.Go(func() { receiveFrames(device, near) })
	stop := sync.OnceFunc(func() {
		cancel()
		running.Wait()
		s.Destroy()
	})
	t.Cleanup(stop)
	return &testGuest{t, s, stop}
}

func framed(frame []byte) []byte {
	return append(binary.BigEndian.AppendUint16(nil, uint16(len(frame))), frame...)
}

func sendFrames(ctx context.Context, device *channel.Endpoint, link io.Writer) {
	for packet := device.ReadContext(ctx); packet != nil; packet = device.ReadContext(ctx) {
		_, _ = link.Write(framed(bytes.Join(packet.AsSlices(), nil)))
		packet.DecRef()
	}
}

func receiveFrames(device *channel.Endpoint, link io.Reader) {
	for {
		var size uint16
		if binary.Read(link, binary.BigEndian, &size) != nil {
			return
		}
		frame := make([]byte, size)
		if _, err := io.ReadFull(link, frame); err != nil {
			return
		}
		packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame)})
		device.InjectInbound(0, packet)
		packet.DecRef()
	}
}

func fullAddress(address string) tcpip.FullAddress {
	to := netip.MustParseAddrPort(address)
	return tcpip.FullAddress{Addr: tcpip.AddrFrom4(to.Addr().As4()), Port: to.Port()}
}

func (g *testGuest) udp(address string) net.Conn {
	g.t.Helper()
	to := fullAddress(address)
	conn, err := gonet.DialUDP(g.stack, nil, &to, ipv4.ProtocolNumber)
	if err != nil {
		g.t.Fatal(err)
	}
	g.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

func question(name string, kind dnsmessage.Type) []byte {
	query, _ := (&dnsmessage.Message{
		Header:    dnsmessage.Header{ID: 7, RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: kind, Class: dnsmessage.ClassINET}},
	}).Pack()
	return query
}

// resolve asks the gateway for a name's IPv4 addresses.
func (g *testGuest) resolve(name string) (addrs []string, code dnsmessage.RCode) {
	g.t.Helper()
	conn := g.udp(netip.AddrPortFrom(netip.AddrFrom4(wire.GatewayIP), dnsPort).String())
	_, _ = conn.Write(question(name, dnsmessage.TypeA))
	buf := make([]byte, 512)
	n, err := conn.Read(buf)
	var reply dnsmessage.Message
	if err = errors.Join(err, reply.Unpack(buf[:n])); err != nil {
		g.t.Fatalf("resolving %s: %v", name, err)
	}
	for _, answer := range reply.Answers {
		addrs = append(addrs, netip.AddrFrom4(answer.Body.(*dnsmessage.AResource).A).String())
	}
	return addrs, reply.RCode
}

// dial connects to an address, or to a name by way of the gateway's DNS.
func (g *testGuest) dial(address string) (*gonet.TCPConn, error) {
	g.t.Helper()
	if host, port, _ := net.SplitHostPort(address); net.ParseIP(host) == nil {
		addrs, code := g.resolve(host)
		if len(addrs) == 0 {
			return nil, errors.New(code.String())
		}
		address = net.JoinHostPort(addrs[0], port)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := gonet.DialContextTCP(ctx, g.stack, fullAddress(address), ipv4.ProtocolNumber)
	if ctx.Err() != nil {
		g.t.Errorf("connecting to %s timed out: a refusal must be explicit", address)
	}
	if err == nil {
		_ = conn.SetDeadline(time.Now().Add(patience))
	}
	return conn, err
}

func (g *testGuest) mustDial(address string) *gonet.TCPConn {
	g.t.Helper()
	conn, err := g.dial(address)
	if err != nil {
		g.t.Fatalf("connecting to %s: %v", address, err)
	}
	g.t.Cleanup(func() { conn.Close() })
	return conn
}

// exchange sends text, half-closes, and returns all that comes back.
func (g *testGuest) exchange(address, text string) (string, error) {
	g.t.Helper()
	conn := g.mustDial(address)
	go func() {
		_, _ = io.WriteString(conn, text)
		_ = conn.CloseWrite()
	}()
	reply, err := io.ReadAll(conn)
	return string(reply), err
}

func (g *testGuest) client() *http.Client {
	transport := &http.Transport{DialContext: func(_ context.Context, _, address string) (net.Conn, error) { return g.dial(address) }}
	g.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}
