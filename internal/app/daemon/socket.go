package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
)

const socketCheckInterval = time.Second

// ownerSocket accepts only this user and root: a claim can read the daemon's
// files and run its commands. The file's mode says the same, but is set a moment
// after the file appears.
type ownerSocket struct {
	*net.UnixListener
	path string
	file fs.FileInfo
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
			s.file, err = os.Stat(path)
			err = cmp.Or(err, os.Chmod(path, 0o600))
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

func isOwner(conn *net.UnixConn) bool {
	peer, err := unixsock.Peer(conn)
	return err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
}

// lost reports whether the socket's file was deleted, as with the whole cache.
func (s *ownerSocket) lost() bool {
	now, err := os.Stat(s.path)
	return errors.Is(err, fs.ErrNotExist) || err == nil && (!os.SameFile(now, s.file) || !flock.IsAt(s.lock, s.lock.Name()))
}

// serve serves on the socket until the server closes. If the socket
// is lost it listens again, or returns why it cannot.
func (s *ownerSocket) serve(server *http.Server, log *slog.Logger) error {
	for {
		served := make(chan error, 1)
		go func(s *ownerSocket) { served <- server.Serve(s) }(s)
		for lost := false; !lost; lost = s.lost() {
			select {
			case err := <-served:
				s.release()
				return err
			case <-time.After(socketCheckInterval):
			}
		}
		s.release()
		var err error
		if s, err = listenForOwner(s.path); err != nil {
			return fmt.Errorf("its socket was deleted, and could not be made again: %w", err)
		}
		log.Warn("the socket was deleted; listening again on " + s.path)
	}
}

// release lets the next daemon start.
func (s *ownerSocket) release() {
	if s.UnixListener != nil {
		s.Close()
	}
	if flock.IsAt(s.lock, s.lock.Name()) { // else the file may be another daemon's
		_ = os.Remove(s.path) // the next daemon would
	}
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
