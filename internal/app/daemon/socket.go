package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
)

// ownerSocket accepts only this user and root: a claim can read the daemon's
// files and run its commands. The file's mode says the same, but is set a moment
// after the file appears.
type ownerSocket struct {
	*net.UnixListener
	path string
	lock *os.File
}

func listenForOwner(path string) (*ownerSocket, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(path+".lock", os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := flock.Lock(lock, flock.TryExclusive); err != nil {
		lock.Close()
		return nil, fmt.Errorf("%s is %w: stop the other daemon, or set SBX_HOME to another directory", path, err)
	}
	s := &ownerSocket{path: path, lock: lock}
	// With the lock held, a socket that is there is a dead daemon's.
	if err = os.Remove(path); err == nil || errors.Is(err, fs.ErrNotExist) {
		if s.UnixListener, err = unixsock.Listen(path); err == nil {
			err = os.Chmod(path, 0o600)
		}
	}
	if err != nil {
		s.release()
		return nil, fmt.Errorf("listening on %s: %w", path, err)
	}
	return s, nil
}

func (s *ownerSocket) Accept() (net.Conn, error) {
	for {
		conn, err := s.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if isOwner(conn) {
			return conn, nil
		}
		conn.Close()
	}
}

func isOwner(conn *net.UnixConn) (owner bool) {
	raw, err := conn.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		owner = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	}) == nil && owner
}

// release lets the next daemon start.
func (s *ownerSocket) release() {
	if s.UnixListener != nil {
		s.Close()
	}
	_ = os.Remove(s.path) // the next daemon would
	s.lock.Close()
}

// notifySystemd tells the service manager, if there is one.
func notifySystemd(state string) {
	if path := os.Getenv("NOTIFY_SOCKET"); path != "" {
		if conn, err := net.Dial("unixgram", path); err == nil {
			_, _ = conn.Write([]byte(state)) // systemd reports a start that timed out
			conn.Close()
		}
	}
}
