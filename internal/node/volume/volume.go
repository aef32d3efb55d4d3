// Package volume keeps state volumes: named disks that outlive sandboxes.
//
// A volume is one sparse file, NAME.v1.ext4, holding a journalled ext4. Guests
// write it, so once it is made the host never looks inside.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

const (
	// DefaultSize is that of a volume whose size was not given.
	DefaultSize = 16 << 30

	version = 1
	maxName = 64
	// lockGrace outlasts a List, or a holder that is already exiting.
	lockGrace = 300 * time.Millisecond
)

// Errors that callers can tell apart.
var (
	ErrInUse    = errkind.ErrVolumeInUse
	ErrNotFound = errors.New("no such state volume")
)

// Volume is a volume that its opener alone may write.
type Volume struct {
	Path string
	// Lock keeps other writers out for as long as any copy of it is open.
	Lock *os.File
}

// Info describes a volume.
type Info struct {
	Name     string
	Size     int64 // as the guest sees it
	Occupied int64 // on the host's disk
	Modified time.Time
	InUse    bool
}

// CheckName says whether name can be a volume's.
func CheckName(name string) error {
	const alphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	if name == "" || len(name) > maxName || !strings.Contains(alphanumeric, name[:1]) || strings.Trim(name, alphanumeric+"._-") != "" {
		return fmt.Errorf("%.100q is not a state volume's name: use up to %d letters, digits, '.', '_' and '-', starting with a letter or a digit", name, maxName)
	}
	return nil
}

// Open takes the volume called name in dir, or fails with ErrInUse. If there is
// none it makes one of size bytes, or DefaultSize for 0; one that exists keeps its size.
func Open(dir, name string, size int64) (*Volume, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	path := Path(dir, name)
	lock, err := take(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = create(dir, name, cmp.Or(size, DefaultSize)); err == nil {
			lock, err = take(path)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("state volume %s: %w", name, err)
	}
	return &Volume{Path: path, Lock: lock}, nil
}

// Path returns where the volume called name is in dir.
func Path(dir, name string) string { return filepath.Join(dir, fileName(name, version)) }

func take(path string) (*os.File, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lockGrace)
	defer cancel()
	lock, err := flock.Wait(ctx, path, 0, nil)
	if errors.Is(err, flock.ErrHeld) {
		return nil, fmt.Errorf("%w by a sandbox: stop that one first (see `sbxpull ps`)", ErrInUse)
	}
	return lock, err
}

func create(dir, name string, size int64) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	// Or a second creator would replace the volume that the first is using.
	lock, err := flock.Open(dir, flock.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	found, err := find(dir, name)
	switch {
	case err == nil && found.version != version:
		return fmt.Errorf("it has format %d, and this release knows format %d: use a newer sbxpull", found.version, version)
	case !errors.Is(err, ErrNotFound):
		return err
	}
	if err := ext4.WriteEmpty(filepath.Join(dir, fileName(name, version)), ext4.EmptyOptions{Size: size, Journal: true}); err != nil {
		return err
	}
	return lock.Sync()
}

// List describes the volumes in dir, sorted by name.
func List(dir string) ([]Info, error) {
	files, err := scan(dir)
	if err != nil {
		return nil, err
	}
	volumes := []Info{}
	for _, f := range files {
		stat, err := os.Stat(f.path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		lock, err := flock.Open(f.path, flock.TryExclusive)
		if err == nil {
			lock.Close()
		}
		volumes = append(volumes, Info{
			Name: f.name, Size: stat.Size(), Occupied: stat.Sys().(*syscall.Stat_t).Blocks * 512,
			Modified: stat.ModTime(), InUse: errors.Is(err, flock.ErrHeld),
		})
	}
	return volumes, nil
}

// Remove deletes a volume, unless it is in use, or one of checks fails while
// nobody can take it.
func Remove(dir, name string, checks ...func() error) error {
	found, err := find(dir, name)
	if err != nil {
		return err
	}
	lock, err := take(found.path)
	if err != nil {
		return fmt.Errorf("state volume %s: %w", name, err)
	}
	defer lock.Close()
	for _, check := range checks {
		if err := check(); err != nil {
			return err
		}
	}
	return os.Remove(found.path)
}

// file is a volume in any format.
type file struct {
	path, name string
	version    int
}

func fileName(name string, version int) string { return fmt.Sprintf("%s.v%d.ext4", name, version) }

func find(dir, name string) (file, error) {
	files, err := scan(dir)
	if i := slices.IndexFunc(files, func(f file) bool { return f.name == name }); i >= 0 {
		return files[i], nil
	}
	return file{}, cmp.Or(err, fmt.Errorf("%w: %.100q (see `sbxpull state ls`)", ErrNotFound, name))
}

func scan(dir string) ([]file, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var files []file
	for _, entry := range entries {
		stem := strings.TrimSuffix(entry.Name(), ".ext4")
		suffix := filepath.Ext(stem)
		f := file{path: filepath.Join(dir, entry.Name()), name: strings.TrimSuffix(stem, suffix)}
		f.version, _ = strconv.Atoi(strings.TrimPrefix(suffix, ".v"))
		if entry.Name() == fileName(f.name, f.version) && CheckName(f.name) == nil {
			files = append(files, f)
		}
	}
	slices.SortStableFunc(files, func(a, b file) int { return cmp.Compare(a.name, b.name) })
	return files, nil
}
