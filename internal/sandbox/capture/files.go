package capture

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Temp is a directory for a capture under way. It goes when the last process that
// holds it closes it, or with the next Sweep.
type Temp struct {
	Dir  string
	lock *os.File
}

// NewTemp makes an empty one.
func NewTemp(dirs home.Dirs) (*Temp, error) {
	for {
		dir := filepath.Join(dirs.Captures(), rand.Text())
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		if t, err := HoldTemp(dir); !errors.Is(err, fs.ErrNotExist) { // else a sweep came between
			return t, err
		}
	}
}

// HoldTemp holds one that another process made.
func HoldTemp(dir string) (*Temp, error) {
	lock, err := flock.Open(dir, flock.Shared)
	return &Temp{dir, lock}, err
}

// Close lets go of the directory.
func (t *Temp) Close() {
	_ = t.lock.Close()
	removeIfFree(t.Dir)
}

func removeIfFree(dir string) {
	if lock, err := flock.Open(dir, flock.TryExclusive); err == nil {
		_, _ = os.RemoveAll(dir), lock.Close() // the next sweep tries again
	}
}

// Sweep removes what captures that were killed have left.
func Sweep(dirs home.Dirs) {
	entries, _ := os.ReadDir(dirs.Captures()) // most hosts have none
	for _, entry := range entries {
		removeIfFree(filepath.Join(dirs.Captures(), entry.Name()))
	}
}

// TemplateDir returns where the capture in dir has its template's files, and
// whether it does. One of a template that is lazy, or on another filesystem, may not.
func TemplateDir(dir string) (string, bool) {
	dir = filepath.Join(dir, templateDir)
	_, err := os.Stat(dir)
	return dir, err == nil
}

// IsWhole reports whether a cache entry's files are complete. Those of a lazy
// start are not, until its fill has ended.
func IsWhole(entry string) bool {
	_, err := os.Stat(filepath.Join(entry, "whole.json"))
	return err == nil
}

// KeepTemplate gives the capture in dir all the files of a template, or none. entry
// is a whole one of the cache, or another capture's. put is os.Link or LinkOrCopy.
func KeepTemplate(dir string, config *snapshotfmt.Config, entry string, put func(from, to string) error) error {
	final, has := TemplateDir(dir)
	if has {
		return nil
	}
	partial, err := os.MkdirTemp(dir, ".")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	for _, name := range config.FileNames() {
		if err := put(filepath.Join(entry, name), filepath.Join(partial, name)); err != nil {
			return err
		}
	}
	for _, name := range entryFiles {
		if err := put(filepath.Join(entry, name), filepath.Join(partial, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := os.Rename(partial, final); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// HotFile is the name of the hot set among a template's files.
const HotFile = "hot"

var entryFiles = []string{"manifest.json", "index", HotFile}

// LinkOrCopy is for files that nobody writes.
func LinkOrCopy(from, to string) error {
	if os.Link(from, to) == nil {
		return nil
	}
	return sparse.Copy(to, from)
}

// Link makes dir another name for the capture, which then outlives the first.
func (c *Capture) Link(dir string) (*Capture, error) {
	linked := *c
	linked.Dir = dir
	return &linked, filepath.WalkDir(c.Dir, func(path string, entry fs.DirEntry, err error) error {
		to := filepath.Join(dir, strings.TrimPrefix(path, c.Dir))
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return os.MkdirAll(to, 0o700)
		}
		return os.Link(path, to)
	})
}

// Flush puts the capture on the disk, its template included.
func (c *Capture) Flush() error {
	var flushing errgroup.Group
	err := filepath.WalkDir(c.Dir, func(path string, _ fs.DirEntry, err error) error {
		flushing.Go(func() error { return atomicfile.Flush(path) })
		return err
	})
	return errors.Join(err, flushing.Wait())
}
