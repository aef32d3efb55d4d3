package dirstore

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// To delete anything, a prune must first write the index and its notice. A full
// disk is when that matters most, so a layout with tags holds some space back.

const reserveSize = 256 << 10

func (s *Store) reservePath() string { return filepath.Join(s.dir, "reserve") }

// keepReserve does what it can: the disk may be too full, or unable to allocate.
func (s *Store) keepReserve() {
	if info, err := os.Stat(s.reservePath()); err == nil && info.Size() == reserveSize {
		return
	}
	if f, err := os.OpenFile(s.reservePath(), os.O_WRONLY|os.O_CREATE, 0o666); err == nil {
		_ = unix.Fallocate(int(f.Fd()), 0, 0, reserveSize)
		f.Close()
	}
}

// usingReserve calls write, and again with the reserve given up if the disk is full.
func (s *Store) usingReserve(write func() error) error {
	err := write()
	if (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) && os.Remove(s.reservePath()) == nil {
		return write()
	}
	return err
}
