package launch

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Listen binds a Unix socket at path, for a child process to accept on.
func Listen(path string) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("making a socket: %w", err)
	}
	socket := os.NewFile(uintptr(fd), path)
	err = withShortPath(path, func(short string) error {
		if err := unix.Bind(fd, &unix.SockaddrUnix{Name: short}); err != nil {
			return err
		}
		return unix.Listen(fd, 1)
	})
	if err != nil {
		socket.Close()
		return nil, fmt.Errorf("listening on %s: %w", path, err)
	}
	return socket, nil
}

// Dial connects to the Unix socket at path, which may be of any length.
func Dial(path string) (conn *net.UnixConn, err error) {
	err = withShortPath(path, func(short string) (err error) {
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: short, Net: "unix"})
		return err
	})
	return conn, err
}

// withShortPath gives use a name for path that fits a socket address.
func withShortPath(path string, use func(string) error) error {
	if len(path) < len(unix.RawSockaddrUnix{}.Path) {
		return use(path)
	}
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: filepath.Dir(path), Err: err}
	}
	defer unix.Close(dir)
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path)))
}

// Exchange runs talk, and interrupts its reads and writes on conn if ctx ends.
// An interrupted connection is of no further use.
func Exchange(ctx context.Context, conn net.Conn, talk func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	err := talk()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}
