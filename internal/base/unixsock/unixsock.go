// Package unixsock opens Unix sockets at paths of any length. An address holds
// only 107 bytes, which a deep $SBX_HOME soon passes.
package unixsock

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Listen listens at path. Closing the listener leaves the file.
func Listen(path string) (*net.UnixListener, error) {
	listener, err := with(path, func(addr *net.UnixAddr) (*net.UnixListener, error) { return net.ListenUnix("unix", addr) })
	if err == nil {
		listener.SetUnlinkOnClose(false) // its short name is no longer valid
	}
	return listener, err
}

// Dial connects to path.
func Dial(path string) (*net.UnixConn, error) {
	return with(path, func(addr *net.UnixAddr) (*net.UnixConn, error) { return net.DialUnix("unix", nil, addr) })
}

func with[T any](path string, use func(*net.UnixAddr) (*T, error)) (*T, error) {
	if len(path) >= len(unix.RawSockaddrUnix{}.Path) {
		dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, &os.PathError{Op: "open", Path: filepath.Dir(path), Err: err}
		}
		defer unix.Close(dir)
		path = fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path))
	}
	return use(&net.UnixAddr{Name: path, Net: "unix"})
}

// Peer returns the credentials of the process at the other end, or zeros.
func Peer(conn *net.UnixConn) (peer unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return peer, err
	}
	var found *unix.Ucred
	closed := raw.Control(func(fd uintptr) { found, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return *cmp.Or(found, &peer), errors.Join(closed, err)
}
