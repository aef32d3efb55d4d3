// Package workdir gives a build a scratch directory that does not outlive the
// next build, however this one ends.
package workdir

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
)

// Dir is a directory that is locked for as long as its process lives.
type Dir struct {
	Path string
	lock *os.File
}

// New makes a directory in parent, and removes those that nobody holds.
func New(ctx context.Context, parent string) (*Dir, error) {
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	// Else another build could sweep ours away before we have locked it.
	guard, err := Lock(ctx, parent, nil)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	sweep(parent)
	path, err := os.MkdirTemp(parent, "")
	if err != nil {
		return nil, err
	}
	lock, err := Lock(ctx, path, nil)
	if err != nil {
		return nil, err
	}
	return &Dir{path, lock}, nil
}

// Close removes the directory.
func (d *Dir) Close() error {
	unmountBelow(d.Path)
	return errors.Join(os.RemoveAll(d.Path), d.lock.Close())
}

// unmountBelow detaches the mounts that a killed rehearsal left.
func unmountBelow(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); entry.IsDir() && lazyfs.Unmount(path) != nil {
			unmountBelow(path)
		}
	}
}

func sweep(parent string) {
	impatient, cancel := context.WithCancel(context.Background())
	cancel()
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		path := filepath.Join(parent, entry.Name())
		if lock, err := Lock(impatient, path, nil); err == nil {
			machine.KillStrays(path)
			_ = (&Dir{path, lock}).Close() // the next sweep tries again
		}
	}
}

// Lock opens a file or directory and locks it until the result is closed. If
// another holds it, Lock calls waiting, unless that is nil, and waits.
func Lock(ctx context.Context, path string, waiting func()) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for {
		err := flock.Lock(file, flock.TryExclusive)
		if err == nil {
			return file, nil
		}
		if !errors.Is(err, flock.ErrHeld) || ctx.Err() != nil {
			file.Close()
			return nil, cmp.Or(context.Cause(ctx), err)
		}
		if waiting != nil {
			waiting()
			waiting = nil
		}
		time.Sleep(20 * time.Millisecond)
	}
}
