package egress

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

const (
	maxConnections = 512
	// bufferSize is for each direction of a connection. The guest is a fraction
	// of a millisecond away, so more would not be faster.
	bufferSize = 256 << 10
	// drainTimeout is how long a guest has to take the last bytes of a
	// connection that both sides have ended.
	drainTimeout = 2 * time.Minute

	nic tcpip.NICID = 1
)

// serve runs the stack until frames ends, and returns when all its work has.
func (g *gateway) serve(ctx context.Context, frames io.Reader, out io.WriteCloser) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l := newLink(func(s subject) { g.audit.admit(s, policy.Deny("only TCP, and DNS to the gateway, leave a sandbox")) })
	s, err := newStack(l)
	if err != nil {
		return err
	}
	defer s.Destroy()
	dns, err := gonet.DialUDP(s, &tcpip.FullAddress{NIC: nic, Addr: tcpip.AddrFrom4(wire.GatewayIP), Port: dnsPort}, nil, ipv4.ProtocolNumber)
	if err != nil {
		return err
	}
	open := semaphore.NewWeighted(maxConnections) // from SYN to last byte
	forwarder := tcp.NewForwarder(s, bufferSize, 2*maxConnections, func(request *tcp.ForwarderRequest) { g.accept(ctx, request, open) })
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, forwarder.HandlePacket)

	var running sync.WaitGroup
	running.Go(func() { g.serveDNS(ctx, dns) })
	running.Go(func() {
		if l.writeFrames(ctx, out) != nil {
			out.Close()
		}
	})
	err = l.readFrames(frames)

	cancel()
	out.Close()
	dns.Close()
	s.Close()
	running.Wait()
	_ = open.Acquire(context.Background(), maxConnections) // waits for every connection, and leaves no room for another
	l.Close()
	g.audit.finish()
	return err
}

// newStack returns a stack that answers for every address.
func newStack(l *link) (*stack.Stack, error) {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	sack, timeWait := tcpip.TCPSACKEnabled(true), tcpip.TCPTimeWaitTimeoutOption(0)
	// We close only after the guest has. But a FIN that is sent twice can leave the
	// stack in FIN-WAIT-2, and the connection's slot taken, for this long.
	finWait := tcpip.TCPLingerTimeoutOption(time.Second)
	gateway := tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: tcpip.AddrFrom4(wire.GatewayIP).WithPrefix()}
	for _, err := range []tcpip.Error{
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &sack),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &finWait),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &timeWait), // frames are never delayed or reordered
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: bufferSize, Max: bufferSize}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: bufferSize, Max: bufferSize}),
		s.CreateNIC(nic, l.Endpoint),
		s.AddProtocolAddress(nic, gateway, stack.AddressProperties{}),
		s.SetPromiscuousMode(nic, true),
		s.SetSpoofing(nic, true),
	} {
		if err != nil {
			s.Destroy()
			return nil, fmt.Errorf("setting up the network stack: %s", err)
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}})
	return s, nil
}

// accept answers a SYN. The handshake waits for the server's, so that the guest
// sees a refusal, ours or the server's, as a refused connection.
func (g *gateway) accept(ctx context.Context, request *tcp.ForwarderRequest, open *semaphore.Weighted) {
	id := request.ID()
	addr := netip.AddrFrom4(id.LocalAddress.As4())
	if !open.TryAcquire(1) {
		if ctx.Err() == nil {
			g.audit.admit(subject{Protocol: "tcp", Address: addr.String(), Port: id.LocalPort}, policy.Deny("too many connections"))
		}
		request.Complete(true)
		return
	}
	defer open.Release(1)
	if addr.As4() == wire.GatewayIP && id.LocalPort == dnsPort {
		carry(ctx, request, func(guest guestConn) { g.serveDNSStream(ctx, guest) }, func() {})
		return
	}
	p, err := g.authorize(g.routesTo(ctx, addr), addr, id.LocalPort)
	if err != nil {
		request.Complete(true)
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	f := &flow{permit: p, revoke: func(reason string) {
		g.audit.admit(p.about, policy.Deny("closed by a change of policy: "+reason))
		cancel()
	}}
	defer g.Control.add(f)()
	up, err := g.connect(ctx, p)
	if err != nil {
		request.Complete(true)
		return
	}
	carry(ctx, request, func(guest guestConn) { g.pass(ctx, guest, up, f) }, func() { reset(up.conn) })
}

// carry completes a handshake and serves the connection. It returns once the stack
// holds nothing of it. interrupt is called if the connection ends before serve does.
func carry(ctx context.Context, request *tcp.ForwarderRequest, serve func(guest guestConn), interrupt func()) {
	events := new(waiter.Queue)
	endpoint, failure := request.CreateEndpoint(events)
	request.Complete(failure != nil)
	if failure != nil {
		interrupt()
		return
	}
	guest := guestConn{gonet.NewTCPConn(events, endpoint), endpoint}
	defer guest.endpoint.Abort()
	guest.endpoint.SocketOptions().SetKeepAlive(true)
	entry, changed := waiter.NewChannelEntry(waiter.EventHUp | waiter.EventErr)
	events.EventRegister(&entry)
	defer events.EventUnregister(&entry)
	relayed := make(chan struct{})
	go func() {
		defer close(relayed)
		serve(guest)
	}()
	var deadline <-chan time.Time
	for relaying := relayed; ; {
		state := tcp.EndpointState(guest.endpoint.State())
		if state == tcp.StateError || ctx.Err() != nil {
			// The relay may be waiting for a server that neither reads nor writes.
			guest.endpoint.Abort()
			interrupt()
			<-relayed
			return
		}
		if relaying == nil && (state == tcp.StateClose || state == tcp.StateTimeWait) {
			return
		}
		select {
		case <-relaying:
			relaying, deadline = nil, time.After(drainTimeout)
		case <-deadline:
			return
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// guestConn is the guest's side of a connection.
type guestConn struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
}

// SetLinger lets reset treat both sides alike.
func (c guestConn) SetLinger(sec int) error {
	c.endpoint.SocketOptions().SetLinger(tcpip.LingerOption{Enabled: true, Timeout: time.Duration(sec) * time.Second})
	return nil
}
