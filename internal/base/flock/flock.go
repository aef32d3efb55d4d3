// Package flock takes advisory locks on files and directories. A lock lasts
// until every copy of its descriptor is closed, so it can be handed to another
// process, and a killed holder never leaves it taken.
package flock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

// ErrHeld means that someone else has the lock.
var ErrHeld = errors.New("in use")

// Mode is a kind of lock.
type Mode int

// The modes. TryExclusive gives ErrHeld where the others would wait.
const (
	Shared       Mode = unix.LOCK_SH
	Exclusive    Mode = unix.LOCK_EX
	TryExclusive Mode = unix.LOCK_EX | unix.LOCK_NB
)

// Open opens path for reading and locks it. The file returned is still the one
// at path, even if the lock's last holder removed or replaced it.
func Open(path string, mode Mode) (*os.File, error) { return open(path, 0, mode) }

func open(path string, flag int, mode Mode) (*os.File, error) {
	if flag&os.O_CREATE != 0 {
		flag |= os.O_RDWR // NFS grants an exclusive lock only on a file that is open for writing
	}
	for {
		f, err := os.OpenFile(path, flag, 0o666)
		if err != nil {
			return nil, err
		}
		if err = Lock(f, mode); err == nil && IsAt(f, path) {
			return f, nil
		}
		f.Close()
		if err != nil {
			return nil, err
		}
	}
}

// Wait is Open with an exclusive lock, for as long as ctx allows; its error is then
// ErrHeld too. With os.O_CREATE as flag it makes a missing file. If it has to
// wait it calls waiting once, unless that is nil.
func Wait(ctx context.Context, path string, flag int, waiting func()) (*os.File, error) {
	for {
		f, err := open(path, flag, TryExclusive)
		if !errors.Is(err, ErrHeld) {
			return f, err
		}
		if waiting != nil {
			waiting()
			waiting = nil
		}
		if err := pace.Sleep(ctx, 4*time.Millisecond); err != nil {
			return nil, errkind.Mark(fmt.Errorf("waiting for %s: %w", path, err), ErrHeld)
		}
	}
}

// Lock locks an open file.
func Lock(f *os.File, mode Mode) error {
	for {
		switch err := unix.Flock(int(f.Fd()), int(mode)); {
		case err == nil:
			return nil
		case errors.Is(err, unix.EWOULDBLOCK):
			return ErrHeld
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: "lock", Path: f.Name(), Err: err}
		}
	}
}

// IsAt reports whether f is still the file at path.
func IsAt(f *os.File, path string) bool {
	opened, err := f.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(path)
	return err == nil && os.SameFile(opened, named)
}
