package egress

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// maxQueuedFrames wait for a guest that is slow to read. More are dropped.
const maxQueuedFrames = 1024

// link is the wire between the guest and the stack. It speaks Ethernet and ARP
// itself, and lets only what the stack must see reach it.
type link struct {
	*channel.Endpoint
	// refused is told of each packet that is turned away.
	refused func(subject)
}

func newLink(refused func(subject)) *link {
	endpoint := channel.New(maxQueuedFrames, wire.MTU, "")
	endpoint.LinkEPCapabilities = stack.CapabilityRXChecksumOffload // no wire, no noise
	return &link{endpoint, refused}
}

func (l *link) readFrames(r io.Reader) error {
	buf := make([]byte, wire.MaxFrame)
	for {
		if _, err := io.ReadFull(r, buf[:2]); err != nil {
			return err
		}
		size := int(binary.BigEndian.Uint16(buf))
		if size > len(buf) {
			return fmt.Errorf("a frame has %d bytes, and the limit is %d", size, len(buf))
		}
		if _, err := io.ReadFull(r, buf[:size]); err != nil {
			return err
		}
		l.receive(buf[:size])
	}
}

// writeFrames sends frames that are waiting together.
func (l *link) writeFrames(ctx context.Context, w io.Writer) error {
	out := bufio.NewWriterSize(w, 2*(2+wire.MaxFrame))
	for {
		packet := l.ReadContext(ctx)
		if packet == nil {
			return nil
		}
		head := binary.BigEndian.AppendUint16(out.AvailableBuffer(), uint16(header.EthernetMinimumSize+packet.Size()))
		head = append(append(head, wire.GuestMAC[:]...), wire.GatewayMAC[:]...)
		_, err := out.Write(binary.BigEndian.AppendUint16(head, uint16(packet.NetworkProtocolNumber)))
		for _, part := range packet.AsSlices() {
			_, err = out.Write(part)
		}
		packet.DecRef()
		if l.NumQueued() == 0 {
			err = out.Flush()
		}
		if err != nil {
			return err
		}
	}
}

func (l *link) receive(frame []byte) {
	if len(frame) < header.EthernetMinimumSize {
		return
	}
	switch payload := frame[header.EthernetMinimumSize:]; header.Ethernet(frame).Type() {
	case header.ARPProtocolNumber:
		l.answerARP(payload)
	case header.IPv4ProtocolNumber:
		l.receiveIP(payload)
	}
}

// answerARP serves a guest that has lost its permanent entry for the gateway.
func (l *link) answerARP(request header.ARP) {
	if !request.IsValid() || request.Op() != header.ARPRequest || [4]byte(request.ProtocolAddressTarget()) != wire.GatewayIP {
		return
	}
	reply := make(header.ARP, header.ARPSize)
	reply.SetIPv4OverEthernet()
	reply.SetOp(header.ARPReply)
	copy(reply.HardwareAddressSender(), wire.GatewayMAC[:])
	copy(reply.ProtocolAddressSender(), wire.GatewayIP[:])
	copy(reply.HardwareAddressTarget(), request.HardwareAddressSender())
	copy(reply.ProtocolAddressTarget(), request.ProtocolAddressSender())
	l.send(header.ARPProtocolNumber, reply)
}

func (l *link) receiveIP(ip header.IPv4) {
	// Nothing that we serve needs fragments, which would be state to bound.
	if !ip.IsValid(len(ip)) || ip.SourceAddress().As4() != wire.GuestIP || ip.More() || ip.FragmentOffset() != 0 {
		return
	}
	to, body := netip.AddrFrom4(ip.DestinationAddress().As4()), ip.Payload()
	if len(body) < header.UDPMinimumSize {
		return
	}
	about := subject{Protocol: "ip", Address: to.String()}
	switch ip.TransportProtocol() {
	case header.TCPProtocolNumber:
		if !to.IsLoopback() && !to.IsMulticast() && !to.IsUnspecified() {
			l.deliver(ip)
			return
		}
	case header.UDPProtocolNumber:
		about.Protocol, about.Port = "udp", header.UDP(body).DestinationPort()
		if to.As4() == wire.GatewayIP && about.Port == dnsPort {
			l.deliver(ip)
			return
		}
	case header.ICMPv4ProtocolNumber:
		if header.ICMPv4(body).Type() != header.ICMPv4Echo {
			return
		}
		if about.Protocol = "icmp"; to.As4() == wire.GatewayIP {
			l.deliver(ip)
			return
		}
	}
	if to.IsGlobalUnicast() || to.IsLinkLocalUnicast() { // browsers multicast all the time
		l.refused(about)
		l.send(header.IPv4ProtocolNumber, unreachable(ip))
	}
}

func (l *link) deliver(ip header.IPv4) {
	packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(ip)})
	l.InjectInbound(header.IPv4ProtocolNumber, packet)
	packet.DecRef()
}

func (l *link) send(protocol tcpip.NetworkProtocolNumber, data []byte) {
	packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(data)})
	packet.NetworkProtocolNumber = protocol
	var list stack.PacketBufferList
	list.PushBack(packet)
	_, _ = l.WritePackets(list) // a full queue drops it
	list.DecRef()
}

// unreachable makes the reply that ends a sender's wait at once.
func unreachable(cause header.IPv4) []byte {
	quote := cause[:int(cause.HeaderLength())+header.UDPMinimumSize]
	ip := make(header.IPv4, header.IPv4MinimumSize+header.ICMPv4MinimumSize+len(quote))
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip)),
		TTL:         64,
		Protocol:    uint8(header.ICMPv4ProtocolNumber),
		SrcAddr:     tcpip.AddrFrom4(wire.GatewayIP),
		DstAddr:     tcpip.AddrFrom4(wire.GuestIP),
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	icmp := header.ICMPv4(ip.Payload())
	icmp.SetType(header.ICMPv4DstUnreachable)
	icmp.SetCode(header.ICMPv4AdminProhibited)
	if cause.TransportProtocol() == header.UDPProtocolNumber {
		icmp.SetCode(header.ICMPv4PortUnreachable)
	}
	copy(icmp.Payload(), quote)
	icmp.SetChecksum(^checksum.Checksum(icmp, 0))
	return ip
}
