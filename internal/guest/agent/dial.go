package agent

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// dial reaches a server on any address of the guest.
func (a *agent) dial(c *call, d wire.Dial) (wire.Record, error) {
	conn, err := connect(netip.AddrFrom4([4]byte{127, 0, 0, 1}), d.Port)
	if errors.Is(err, unix.ECONNREFUSED) {
		// Last comes a port that only the firewall's rules lead on, as to a container.
		for _, addr := range append(listeners(d.Port), netip.AddrFrom4(wire.GuestIP)) {
			if other, otherErr := connect(addr, d.Port); otherErr == nil {
				conn, err = other, nil
				break
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connecting to port %d in the guest: %w", d.Port, err)
	}
	if err := c.Send(wire.KindDone, nil); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	wire.Splice(c.stream, conn)
	return nil, errSpliced
}

type socket struct{ *os.File }

// listeners returns an address for each socket that listens on port.
func listeners(port int) (addrs []netip.Addr) {
	const listening = "0A"
	suffix := fmt.Sprintf(":%04X", port)
	for _, name := range []string{"tcp6", "tcp"} {
		table, _ := os.ReadFile(proc.Procfs + "/net/" + name) // a kernel may lack IPv6
		for line := range strings.Lines(string(table)) {
			row := strings.Fields(line)
			if len(row) < 4 || row[3] != listening || !strings.HasSuffix(row[1], suffix) {
				continue
			}
			raw, _ := hex.DecodeString(strings.TrimSuffix(row[1], suffix))
			for word := range slices.Chunk(raw, 4) {
				binary.NativeEndian.PutUint32(word, binary.BigEndian.Uint32(word))
			}
			if addr, ok := netip.AddrFromSlice(raw); ok { // to connect, :: is the loopback
				addrs = append(addrs, addr.Unmap())
			}
		}
	}
	return addrs
}

func connect(addr netip.Addr, port int) (socket, error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: port, Addr: addr.As16()})
	if addr.Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: addr.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return socket{}, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(fd, address)
	}
	if err == nil || errors.Is(err, unix.EISCONN) {
		err = errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1), unix.SetNonblock(fd, true))
	}
	if err != nil {
		_ = unix.Close(fd)
		return socket{}, err
	}
	return socket{os.NewFile(uintptr(fd), "socket")}, nil
}

func (s socket) CloseWrite() error {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	return errors.Join(raw.Control(func(fd uintptr) { err = unix.Shutdown(int(fd), unix.SHUT_WR) }), err)
}
