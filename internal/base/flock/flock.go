// Package flock takes advisory locks on files and directories. A lock lasts
// until every copy of its descriptor is closed, so it can be handed to another
// process, and a killed holder never leaves it taken.
package flock

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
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
func Open(path string, mode Mode) (*os.File, error) {
	for {
		f, err := os.Open(path)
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
