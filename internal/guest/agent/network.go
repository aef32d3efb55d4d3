package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const interfaceName = "eth0"

// network joins a tap device to whichever stream the host opened last. All of
// it is configured before the snapshot, so a clone sees no change of network.
type network struct {
	tap *os.File

	mu      sync.Mutex
	changed sync.Cond
	link    *wire.Stream
}

func (n *network) configure() error {
	n.changed.L = &n.mu
	control, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("opening a socket: %w", err)
	}
	defer unix.Close(control)
	if err := setFlags(control, unix.SIOCSIFFLAGS, "lo", unix.IFF_UP); err != nil {
		return fmt.Errorf("bringing up loopback: %w", err)
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		fmt.Fprintln(os.Stderr, "sbxagent: only loopback works: the guest kernel lacks CONFIG_TUN")
		return nil // the host decides whether the guest is of use without it
	}
	if err := setFlags(fd, unix.TUNSETIFF, interfaceName, unix.IFF_TAP|unix.IFF_NO_PI); err != nil {
		return fmt.Errorf("making %s: %w", interfaceName, err)
	}
	// The link is IPv4 only. The file is missing if the kernel is too.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+interfaceName+"/disable_ipv6", []byte("1"), 0)
	if err := configureLink(control); err != nil {
		return fmt.Errorf("configuring %s: %w", interfaceName, err)
	}
	n.tap = os.NewFile(uintptr(fd), "tap")
	go n.sendFrames()
	return nil
}

func setFlags(fd int, request uint, name string, flags uint16) error {
	r, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	r.SetUint16(flags)
	return unix.IoctlIfreq(fd, request, r)
}

// sockaddr is struct sockaddr, or any 16 bytes of an ifreq's union.
type sockaddr [16]byte

func ipAddress(ip [4]byte) (s sockaddr) {
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
	copy(s[4:], ip[:])
	return s
}

func linkAddress(mac [6]byte) (s sockaddr) {
	binary.NativeEndian.PutUint16(s[:], unix.ARPHRD_ETHER)
	copy(s[2:], mac[:])
	return s
}

func configureLink(fd int) error {
	var name [unix.IFNAMSIZ]byte
	copy(name[:], interfaceName)
	set := func(request uintptr, value sockaddr) error {
		return ioctl(fd, request, unsafe.Pointer(&struct {
			name  [unix.IFNAMSIZ]byte
			value sockaddr
			_     [8]byte
		}{name: name, value: value}))
	}
	var mtu sockaddr
	binary.NativeEndian.PutUint32(mtu[:], wire.MTU)
	var mask [4]byte
	binary.BigEndian.PutUint32(mask[:], 1<<32-1<<(32-wire.PrefixLength))

	// A permanent neighbour cannot go stale while a snapshot sits in a store.
	const complete, permanent = 0x2, 0x4
	neighbour := struct { // struct arpreq
		ip, mac sockaddr
		flags   int32
		_       sockaddr
		device  [unix.IFNAMSIZ]byte
	}{ip: ipAddress(wire.GatewayIP), mac: linkAddress(wire.GatewayMAC), flags: complete | permanent, device: name}
	route := struct { // struct rtentry
		_                          uint64
		destination, gateway, mask sockaddr
		flags                      uint16
		_                          [62]byte
	}{destination: ipAddress([4]byte{}), gateway: ipAddress(wire.GatewayIP), mask: ipAddress([4]byte{}), flags: unix.RTF_UP | unix.RTF_GATEWAY}

	return errors.Join(
		set(unix.SIOCSIFHWADDR, linkAddress(wire.GuestMAC)),
		set(unix.SIOCSIFMTU, mtu),
		set(unix.SIOCSIFADDR, ipAddress(wire.GuestIP)),
		set(unix.SIOCSIFNETMASK, ipAddress(mask)),
		setFlags(fd, unix.SIOCSIFFLAGS, interfaceName, unix.IFF_UP|unix.IFF_BROADCAST|unix.IFF_MULTICAST),
		ioctl(fd, unix.SIOCSARP, unsafe.Pointer(&neighbour)),
		ioctl(fd, unix.SIOCADDRT, unsafe.Pointer(&route)),
	)
}

// sendFrames holds a frame while there is no link, so that what a clone sends in
// its first moments is late and not lost.
func (n *network) sendFrames() {
	buf := make([]byte, 2+wire.MaxFrame)
	var broken *wire.Stream
	for {
		size, err := n.tap.Read(buf[2:])
		if err != nil {
			return // root in the guest deleted the device
		}
		binary.BigEndian.PutUint16(buf, uint16(size))
		for {
			link := n.linkOtherThan(broken)
			if _, err := link.Write(buf[:2+size]); err == nil {
				break
			}
			broken = link
		}
	}
}

func (n *network) linkOtherThan(broken *wire.Stream) *wire.Stream {
	n.mu.Lock()
	defer n.mu.Unlock()
	for n.link == broken {
		n.changed.Wait()
	}
	return n.link
}

func (a *agent) serveNetwork(c *call) (wire.Record, error) {
	n := &a.network
	if n.tap == nil {
		return nil, errSpliced
	}
	n.mu.Lock()
	n.link = c.stream
	n.changed.Broadcast()
	n.mu.Unlock()

	var length [2]byte
	var frame []byte
	for {
		if _, err := io.ReadFull(c.stream, length[:]); err != nil {
			return nil, errSpliced
		}
		size := int(binary.BigEndian.Uint16(length[:]))
		frame = slices.Grow(frame[:0], size)[:size]
		if _, err := io.ReadFull(c.stream, frame); err != nil {
			return nil, errSpliced
		}
		_, _ = n.tap.Write(frame) // a network may drop frames
	}
}
