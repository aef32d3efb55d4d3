// Package diskspace tells when a full disk is the cause of a failure. A VMM whose
// files cannot grow dies of a signal, or gives its guest I/O errors, and says
// nothing of the disk.
package diskspace

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Low is the free space below which a disk is kept for the guests that write to it.
const Low = units.GiB

// margin allows for the small files that a dying VM frees.
const margin = 4 * units.MiB

// FullError is a failure that a full disk caused. It matches ENOSPC, and none of
// the kinds of its symptom.
type FullError struct {
	// Path is on the disk, and Size is the whole disk's, or 0 if that is not known.
	Path    string
	Size    int64
	Symptom error
}

func (e *FullError) Error() string {
	size := ""
	if e.Size > 0 {
		size = " (" + units.FormatSize(e.Size) + " in all)"
	}
	return fmt.Sprintf("no space is left on the disk that holds %s%s: free some, or use a larger disk\nit showed as: %v", e.Path, size, e.Symptom)
}

func (e *FullError) Unwrap() error { return unix.ENOSPC }

// Explain returns a *FullError if err is a write that found no room, or if the
// disk of one of dirs is full. Otherwise it returns err. Call it before the
// failed work's files are removed.
func Explain(err error, dirs ...string) error {
	if _, done := errors.AsType[*FullError](err); done || err == nil {
		return err
	}
	if path := refusedPath(err); path != "" {
		for _, dir := range dirs {
			if rel, relErr := filepath.Rel(dir, path); relErr == nil && filepath.IsLocal(rel) {
				path = dir
			}
		}
		size, _ := measure(path)
		return &FullError{path, size, err}
	}
	for _, dir := range dirs {
		if size, full := measure(dir); full {
			return &FullError{dir, size, err}
		}
	}
	return err
}

// refusedPath returns the directory in which err found no room, if it names one.
func refusedPath(err error) string {
	if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
		return ""
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		return filepath.Dir(failed.Path)
	}
	if failed, ok := errors.AsType[*os.LinkError](err); ok {
		return filepath.Dir(failed.New)
	}
	return ""
}

func measure(dir string) (size int64, full bool) {
	size, free, ok := Measure(dir)
	return size, ok && free < margin
}

// Measure describes the disk that holds path, if it has a size. One that is out of
// inodes has nothing free.
func Measure(path string) (size, free int64, ok bool) {
	var disk unix.Statfs_t
	if unix.Statfs(path, &disk) != nil || disk.Blocks == 0 {
		return 0, 0, false
	}
	if disk.Files == 0 || disk.Ffree > 0 {
		free = int64(disk.Bavail) * disk.Bsize
	}
	return int64(disk.Blocks) * disk.Bsize, free, true
}
