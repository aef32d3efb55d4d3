package agent

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// addSocket shows a listening socket at the mount's target.
func (ms *mounts) addSocket(m wire.Mount) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	source := ms.stage()
	err = errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: source}), unix.Listen(fd, unix.SOMAXCONN), own(source, m.UID, m.GID, m.Mode))
	if err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	if ms.sockets == nil {
		ms.sockets = map[string]int{}
	}
	ms.sockets[m.Target] = fd
	return ms.bind(source, m.Target, false)
}

// acceptClient hands the host the next connection to a mounted socket.
func (a *agent) acceptClient(c *call, request wire.PathRequest) (wire.Record, error) {
	a.mounts.mu.Lock()
	listener, mounted := a.mounts.sockets[request.Path]
	a.mounts.mu.Unlock()
	if !mounted {
		return nil, wire.Invalidf("no socket is mounted on %s", request.Path)
	}
	fd, err := 0, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
		fd, _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
	}
	if err != nil {
		return nil, os.NewSyscallError("accept", err)
	}
	conn := socket{os.NewFile(uintptr(fd), "socket")}
	if err := c.Send(wire.KindDone, nil); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	wire.Splice(c.stream, conn)
	return nil, errSpliced
}
