package project

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
)

const (
	layoutVersion = "v1"
	driveSuffix   = ".ext4"
	recordSuffix  = ".last"
)

// KeepUnused is how long a drive outlasts its last use.
const KeepUnused = 7 * 24 * time.Hour

// cache is a directory of drives, named by their content, and of a record for
// each project: the stamp that it had last, and its drive.
type cache string

func openCache(dir string) (cache, error) {
	dir = filepath.Join(dir, layoutVersion)
	// The drives hold files that may have been their owner's alone.
	return cache(dir), os.MkdirAll(dir, 0o700)
}

func recordKey(dir string, opts Options) string {
	return fmt.Sprintf("%x%s", sha256.Sum256(fmt.Appendf(nil, "%d:%d:%s", opts.UID, opts.GID, dir)), recordSuffix)
}

func (c cache) path(name string) string { return filepath.Join(string(c), filepath.Base(name)) }

func (c cache) readRecord(key string) (stamp, drive string) {
	record, _ := os.ReadFile(c.path(key)) // without one, the drive is made again
	stamp, drive, _ = strings.Cut(string(record), " ")
	return stamp, drive
}

func (c cache) hold(drive string) (*Image, error) {
	hold, err := flock.Open(c.path(drive), flock.Shared)
	if err != nil {
		return nil, err
	}
	return &Image{Path: hold.Name(), Hold: hold}, nil
}

// lookUp returns nil unless the project last had this stamp.
func (c cache) lookUp(key, stamp string) *Image {
	last, drive := c.readRecord(key)
	if last != stamp || !strings.HasSuffix(drive, driveSuffix) {
		return nil
	}
	_ = os.Chtimes(c.path(key), time.Time{}, time.Now()) // at worst it is collected early
	img, _ := c.hold(drive)
	return img
}

// add records the drive that write makes, and keeps it unless the cache has one
// with the digest that write returns.
func (c cache) add(key, stamp string, write func(*os.File) (string, error)) (*Image, error) {
	f, err := atomicfile.Create(string(c))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	digest, err := write(f.File)
	if err != nil {
		return nil, err
	}
	// No collector may see the drive before its record.
	lock, err := flock.Open(string(c), flock.Exclusive)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	drive := digest + driveSuffix
	if _, err = os.Stat(c.path(drive)); errors.Is(err, fs.ErrNotExist) {
		err = f.Replace(c.path(drive))
	}
	if err == nil {
		err = atomicfile.WriteBytes(c.path(key), []byte(stamp+" "+drive))
	}
	if err != nil {
		return nil, err
	}
	c.collect(KeepUnused)
	return c.hold(drive)
}

// Collect removes the drives that no sandbox holds, but for the latest of each
// project used within keep, and returns the bytes freed. Drive does the same,
// with a week, whenever it makes a drive.
func Collect(cacheDir string, keep time.Duration) (int64, error) {
	c := cache(filepath.Join(cacheDir, layoutVersion))
	lock, err := flock.Open(string(c), flock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	defer lock.Close()
	return c.collect(keep), nil
}

// collect leaves for next time whatever it cannot remove.
func (c cache) collect(keep time.Duration) (freed int64) {
	entries, _ := os.ReadDir(string(c))
	wanted := map[string]bool{}
	for _, e := range entries {
		info, err := e.Info()
		switch {
		case err != nil || strings.HasSuffix(e.Name(), driveSuffix):
		case strings.HasSuffix(e.Name(), recordSuffix) && time.Since(info.ModTime()) < keep:
			_, drive := c.readRecord(e.Name())
			wanted[drive] = true
		case strings.HasSuffix(e.Name(), recordSuffix) || time.Since(info.ModTime()) > KeepUnused:
			os.Remove(c.path(e.Name()))
		}
	}
	for _, e := range entries {
		if !strings.HasSuffix(e.Name(), driveSuffix) || wanted[e.Name()] {
			continue
		}
		if lock, err := flock.Open(c.path(e.Name()), flock.TryExclusive); err == nil {
			if info, err := lock.Stat(); err == nil && os.Remove(lock.Name()) == nil {
				freed += info.Size()
			}
			lock.Close()
		}
	}
	return freed
}
