// Package workdir gives a build a scratch directory that does not outlive the
// next build, however this one ends.
package workdir

import (
	"context"
	"errors"
	"os"
	"path/filepath"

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
	guard, err := flock.Wait(ctx, parent, 0, nil)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	sweep(parent)
	path, err := os.MkdirTemp(parent, "")
	if err != nil {
		return nil, err
	}
	lock, err := flock.Wait(ctx, path, 0, nil)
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
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		path := filepath.Join(parent, entry.Name())
		if lock, err := flock.Open(path, flock.TryExclusive); err == nil {
			machine.KillStrays(path)
			_ = (&Dir{path, lock}).Close() // the next sweep tries again
		}
	}
}
