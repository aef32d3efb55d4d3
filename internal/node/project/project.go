// Package project turns a directory of the host into a read-only ext4 drive.
//
// Only directories, regular files and symlinks are taken. A symlink is stored
// as its text and never followed, even if it appears during the walk, so
// nothing outside the directory can reach the drive.
package project

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"time"
)

// IgnoreFile lists, in .gitignore's syntax, what to leave out of its directory.
const IgnoreFile = ".sbxignore"

// Limits on a project, after what is ignored.
const (
	MaxFiles = 1_000_000
	MaxBytes = 64 << 30
	maxPath  = 4000 // with the mount point, under PATH_MAX
)

// ErrTooBroad marks the refusal of the home directory or one that holds it.
var ErrTooBroad = errors.New("too broad a project")

// Options adjust Drive.
type Options struct {
	// AllowHome permits the home directory, and those above it, as the project.
	AllowHome bool
	// UID and GID own every file on the drive. Any user can read them.
	UID, GID uint32
	// Exclude names directories to leave out if the project holds them, such as
	// those with other projects' state. The cache itself always is.
	Exclude []string
}

// Image is a drive in the cache.
type Image struct {
	Path string
	// Hold keeps the drive from being collected while any copy of it is open.
	Hold *os.File
}

// Drive returns a drive with what is in dir now. If nothing there has changed
// since the last call it reads no file. Equal contents share a drive, which has
// the dates of the first.
func Drive(ctx context.Context, cacheDir, dir string, opts Options) (*Image, error) {
	img, err := drive(ctx, cacheDir, dir, opts)
	if err != nil {
		return nil, fmt.Errorf("project %s: %w", dir, err)
	}
	return img, nil
}

// Check reports whether dir is a directory that may be a project.
func Check(dir string, allowHome bool) error {
	root, err := openRoot(dir, allowHome)
	if err != nil {
		return fmt.Errorf("project %s: %w", dir, err)
	}
	return root.Close()
}

func drive(ctx context.Context, cacheDir, dir string, opts Options) (*Image, error) {
	root, err := openRoot(dir, opts.AllowHome)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	c, err := openCache(cacheDir)
	if err != nil {
		return nil, err
	}
	key := recordKey(root.Name(), opts)
	for attempt := 1; ; attempt++ {
		started := time.Now()
		tree, err := scan(ctx, root, append([]string{cacheDir}, opts.Exclude...))
		if err != nil {
			return nil, err
		}
		stamp, settled := tree.stamp(started)
		if img := c.lookUp(key, stamp); img != nil {
			return img, nil
		}
		if !settled {
			stamp = ""
		}
		img, err := c.add(key, stamp, func(f *os.File) (string, error) { return build(ctx, f, root, tree, opts) })
		if !errors.Is(err, errChanged) || attempt == 3 {
			return img, err
		}
	}
}

func openRoot(dir string, allowHome bool) (*os.File, error) {
	if dir == "" {
		return nil, errors.New("no directory was named")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	root, err := openAt(nil, dir, dirFlags)
	if err != nil {
		return nil, err
	}
	info, err := root.Stat()
	if err == nil && !allowHome && holdsHome(info) {
		err = fmt.Errorf("%w: it would show the sandbox a whole home directory, keys included; name a narrower one, or pass --allow-home", ErrTooBroad)
	}
	if err != nil {
		root.Close()
		return nil, err
	}
	return root, nil
}

// holdsHome compares files, not names, so that no symlink or bind mount hides it.
func holdsHome(dir fs.FileInfo) bool {
	home := os.Getenv("HOME")
	if home == "" { // as under systemd
		if u, err := user.Current(); err == nil {
			home = u.HomeDir
		}
	}
	if resolved, err := filepath.EvalSymlinks(home); err == nil {
		home = resolved
	}
	broad := []string{"/", "/home"}
	for ; filepath.IsAbs(home) && home != "/"; home = filepath.Dir(home) {
		broad = append(broad, home)
	}
	return slices.ContainsFunc(broad, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && os.SameFile(info, dir)
	})
}
