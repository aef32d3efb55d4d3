package agent

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// dial reaches servers that listen on loopback alone, as debugging ports do.
func (a *agent) dial(c *call) (wire.Record, error) {
	var d wire.Dial
	if err := wire.Decode(c.args, &d); err != nil {
		return nil, err
	}
	conn, err := connect(unix.AF_INET, &unix.SockaddrInet4{Port: d.Port, Addr: [4]byte{127, 0, 0, 1}})
	if err != nil {
		var err6 error // "localhost" is ::1 to some servers
		if conn, err6 = connect(unix.AF_INET6, &unix.SockaddrInet6{Port: d.Port, Addr: [16]byte{15: 1}}); err6 != nil {
			return nil, fmt.Errorf("connecting to port %d in the guest: %w", d.Port, err)
		}
	}
	if err := c.Send(wire.KindDone, nil); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	wire.Splice(c.stream, conn)
	return nil, errSpliced
}

type socket struct{ *os.File }

func connect(family int, address unix.Sockaddr) (socket, error) {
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
