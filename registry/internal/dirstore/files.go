package dirstore

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
)

func (s *Store) tempDir() string { return filepath.Join(s.dir, "tmp") }

// write replaces path with r's content, whole and durably, or not at all.
func (s *Store) write(path string, r io.Reader) error {
	f, err := s.writeLocked(path, r)
	if err != nil {
		return err
	}
	defer f.Close()
	return syncDir(filepath.Dir(path))
}

// writeLocked is write, and returns the file still locked.
func (s *Store) writeLocked(path string, r io.Reader) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, classifyWrite(err)
	}
	f, err := s.createTemp()
	if err != nil {
		return nil, classifyWrite(err)
	}
	// Hiding the file's ReadFrom makes the copy use our larger buffer.
	_, err = io.CopyBuffer(struct{ io.Writer }{f}, r, make([]byte, 256<<10))
	if err == nil {
		err = f.Replace(path)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f.File, nil
}

// createTemp returns a new file, locked to show that its writer lives.
func (s *Store) createTemp() (*atomicfile.File, error) {
	if err := os.MkdirAll(s.tempDir(), 0o777); err != nil {
		return nil, err
	}
	for {
		f, err := atomicfile.Create(s.tempDir())
		if err != nil {
			return nil, err
		}
		if err := flock.Lock(f.File, flock.Exclusive); err != nil {
			f.Close()
			return nil, err
		}
		// Until it was locked, a file with a name looked abandoned.
		if _, err := os.Stat(f.Name()); !errors.Is(err, fs.ErrNotExist) {
			return f, nil
		}
		f.Close()
	}
}

// removeAbandoned deletes the temporary files of writers that died.
func (s *Store) removeAbandoned() {
	entries, _ := readDir(s.tempDir())
	for _, entry := range entries {
		removeIfUnlocked(filepath.Join(s.tempDir(), entry.Name()))
	}
}

// removeIfUnlocked reports whether nobody holds the file at path.
func removeIfUnlocked(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer f.Close()
	if flock.Lock(f, flock.Shared|unix.LOCK_NB) != nil {
		return false
	}
	os.Remove(path)
	return true
}

// locked runs change while no other writer can touch the index or the leases.
func (s *Store) locked(ctx context.Context, change func() error) error {
	if err := os.MkdirAll(s.dir, 0o777); err != nil {
		return classifyWrite(err)
	}
	lock, err := flock.Wait(ctx, filepath.Join(s.dir, "lock"), os.O_CREATE, nil)
	if errors.Is(err, flock.ErrHeld) {
		return err
	} else if err != nil {
		return classifyWrite(err)
	}
	defer lock.Close()
	return change()
}

// classifyWrite keeps the path in an error about a missing parent directory.
func classifyWrite(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return classify(err)
}

func syncDir(dir string) error {
	if err := atomicfile.Flush(dir); !errors.Is(err, unix.EINVAL) { // not every filesystem can
		return err
	}
	return nil
}

// readDir takes a missing directory for an empty one.
func readDir(dir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return entries, classify(err)
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return classify(err)
	}
	return nil
}
