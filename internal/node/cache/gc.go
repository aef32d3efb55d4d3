package cache

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/registry"
)

// abandonedAfter is how long an unfinished pull is kept for a retry.
const abandonedAfter = 24 * time.Hour

// GCOptions say what to remove, beyond templates that no reference names any
// more and pulls that were abandoned or have filled the disk.
type GCOptions struct {
	// MaxSize evicts the least recently used down to this size. Zero is the
	// configured one.
	MaxSize int64
	// All removes every template that is neither in use nor wanted.
	All    bool
	DryRun bool

	only     digest.Digest // consider no other entry
	onlySize bool          // remove nothing but to meet the size
}

// GCResult is what was removed. Sizes count shared files once.
type GCResult struct {
	Removed []Info `json:"removed"`
	Freed   int64  `json:"freed"`
	Size    int64  `json:"size"`
}

// GC never removes a template that is in use or wanted.
func (c *Cache) GC(opts GCOptions) (GCResult, error) {
	opts.MaxSize = cmp.Or(opts.MaxSize, c.config.CacheSize)
	kept, err := c.List()
	if err != nil {
		return GCResult{}, err
	}
	result, before := GCResult{Removed: []Info{}}, totalSize(kept)
	free, err := c.free()
	diskFull := err == nil && free < headroom
	garbage := func(info Info) bool {
		useless := len(info.Refs) == 0
		if !info.Whole && !info.captured {
			useless = diskFull || time.Since(info.LastUsed) > abandonedAfter
		}
		return opts.All || useless && !opts.onlySize
	}
	overSize := func(Info) bool { return opts.MaxSize > 0 && totalSize(kept) > opts.MaxSize }
	for _, shouldGo := range []func(Info) bool{garbage, overSize} {
		for _, info := range slices.Clone(kept) {
			if info.InUse || info.Wanted || opts.only != "" && info.Digest != opts.only || !shouldGo(info) {
				continue
			}
			gone := opts.DryRun
			if !gone {
				if gone, err = c.evict(info.Digest); err != nil {
					return result, err
				}
			}
			if gone {
				result.Removed = append(result.Removed, info)
				kept = slices.DeleteFunc(kept, func(other Info) bool { return other.Digest == info.Digest })
			}
		}
	}
	result.Size = totalSize(kept)
	result.Freed = before - result.Size
	if opts.DryRun {
		return result, nil
	}
	return result, c.sweep(result.Removed)
}

// Drop forgets the templates that have this name, in any store, and returns them. It
// then runs a GC, so one that is in use goes with a later Drop.
func (c *Cache) Drop(name string) (dropped []digest.Digest, _ error) {
	refs, err := c.refs()
	for d, texts := range refs {
		for _, text := range texts {
			if ref, bad := registry.ParseRef(text); bad == nil && ref.Name() == name {
				dropped, err = append(dropped, d), errors.Join(err, c.Forget(ref))
			}
		}
	}
	if err == nil {
		_, err = c.GC(GCOptions{})
	}
	return dropped, err
}

// trim keeps the cache to its size, as far as it may.
func (c *Cache) trim(log *slog.Logger) {
	result, err := c.GC(GCOptions{onlySize: true})
	for _, info := range result.Removed {
		log.Info(fmt.Sprintf("evicted %s (%.19s) to keep the cache under %s", info.Name, info.Digest, units.FormatSize(c.config.CacheSize)))
	}
	if err != nil {
		log.Warn("trimming the cache", "error", err)
	} else if c.config.CacheSize > 0 && result.Size > c.config.CacheSize {
		log.Warn(fmt.Sprintf("the cache holds %s, over its cache_size of %s, but all of it is in use or wanted",
			units.FormatSize(result.Size), units.FormatSize(c.config.CacheSize)))
	}
}

// evict removes an entry unless it is in use. It leaves its place in one step,
// so that no one finds half of it.
func (c *Cache) evict(d digest.Digest) (gone bool, err error) {
	dir := c.path(entriesDir, d.Encoded())
	held, err := flock.Open(dir, flock.TryExclusive)
	if errors.Is(err, flock.ErrHeld) || errors.Is(err, os.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	// Not into a directory that would have to be made: the disk may be full.
	trash := c.path(entriesDir, trashPrefix+rand.Text())
	err = os.Rename(dir, trash)
	if errors.Is(err, unix.ENOSPC) {
		err = os.RemoveAll(dir)
	}
	held.Close()
	if err != nil {
		return false, err
	}
	return true, os.RemoveAll(trash)
}

// sweep clears what killed processes left, and the references to what has gone.
func (c *Cache) sweep(removed []Info) error {
	var errs []error
	for _, info := range removed {
		for _, ref := range info.Refs {
			var record refRecord
			if path := c.path(refsDir, fileNameFor(ref)); readJSON(path, &record) && record.Digest == info.Digest {
				errs = append(errs, os.RemoveAll(path))
			}
		}
	}
	names, err := c.list(entriesDir)
	errs = append(errs, err)
	for _, name := range names {
		if strings.HasPrefix(name, trashPrefix) {
			errs = append(errs, os.RemoveAll(c.path(entriesDir, name)))
		}
	}
	names, err = c.list(mountsDir)
	errs = append(errs, err)
	for _, name := range names {
		errs = append(errs, lazyfs.Place{Dir: c.path(entriesDir, name), Mount: c.path(mountsDir, name)}.Clear())
	}
	return errors.Join(errs...)
}
