// Package stepcache keeps the results of build steps, on this host and in stores.
//
// A build makes each file in a directory of its own, and publishes it by a hard
// link or a rename, so a killed build leaves nothing partial. It reads each file
// through a hard link in that directory, so eviction needs no lock.
package stepcache

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/workdir"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
)

// Kind is a class of files. Each has its own limit, so that large files which
// are quick to make do not push out small ones which are not.
type Kind string

// The kinds.
const (
	Layers    Kind = "layers"
	Drives    Kind = "drives"
	Standbys  Kind = "standbys"
	Volumes   Kind = "volumes"
	Downloads Kind = "downloads"
	Outlines  Kind = "outlines"
	notes     Kind = "notes"
)

// Cache is one build's view of the cache. Its files and notes are safe for
// concurrent use, and its layers are not. Any number of builds may share a directory.
type Cache struct {
	// Limits bounds the disk space of each kind. What was used least recently
	// goes first.
	Limits map[Kind]int64

	dir  string
	work *workdir.Dir
	// offered holds the layers of remote caches, by key.
	offered map[string][]offer
	// used holds the layers of this build, in order.
	used []Layer
}

// Open opens the cache in dir, and clears away what killed builds left there.
func Open(ctx context.Context, dir string) (*Cache, error) {
	c := &Cache{
		dir:     filepath.Join(dir, "v1"),
		offered: map[string][]offer{},
		Limits:  map[Kind]int64{Layers: 16 << 30, Volumes: 16 << 30, Drives: 6 << 30, Standbys: 1 << 30, Downloads: 2 << 30, Outlines: 512 << 20, notes: 256 << 20},
	}
	for kind := range c.Limits {
		if err := os.MkdirAll(filepath.Join(c.dir, string(kind)), 0o700); err != nil {
			return nil, fmt.Errorf("opening the step cache: %w", err)
		}
	}
	var err error
	if c.work, err = workdir.New(ctx, filepath.Join(c.dir, "work")); err != nil {
		return nil, fmt.Errorf("opening the step cache: %w", err)
	}
	return c, nil
}

// Close brings the cache within its limits. Every path that it gave is then void.
func (c *Cache) Close() error {
	for kind := range c.Limits {
		c.trim(kind)
	}
	return c.work.Close()
}

// TempDir returns a directory, on the cache's file system, that goes at Close.
func (c *Cache) TempDir() string { return c.work.Path }

// TempPath returns an unused name in TempDir.
func (c *Cache) TempPath() string { return filepath.Join(c.work.Path, rand.Text()[:8]) }

func (c *Cache) path(kind Kind, key string) string {
	return filepath.Join(c.dir, string(kind), digest.FromString(key).Encoded())
}

// Find returns a path to the file kept under key. The caller may remove it.
func (c *Cache) Find(kind Kind, key string) (string, bool) {
	held := c.TempPath()
	if os.Link(c.path(kind, key), held) != nil {
		return "", false
	}
	touch(held)
	return held, true
}

// File is Find, but has write make the file if it is missing. Builds that race
// to make it all end up with the same one.
func (c *Cache) File(kind Kind, key string, write func(path string) error) (string, error) {
	if held, ok := c.Find(kind, key); ok {
		return held, nil
	}
	made := c.TempPath()
	err := write(made)
	if err == nil {
		err = atomicfile.Flush(made) // or a power cut could leave it half written
	}
	if err == nil {
		c.trim(kind)
		if err = os.Link(made, c.path(kind, key)); errors.Is(err, fs.ErrExist) {
			if held, ok := c.Find(kind, key); ok {
				return held, os.Remove(made)
			}
			return made, nil
		}
	}
	if err != nil {
		os.Remove(made)
		return "", err
	}
	return made, nil
}

// Forget drops the file kept under key. Builds that have it keep it.
func (c *Cache) Forget(kind Kind, key string) { os.Remove(c.path(kind, key)) }

// ReadNote decodes the note kept under key, and reports whether it could.
func (c *Cache) ReadNote(key string, note any) bool {
	touch(c.path(notes, key))
	return atomicfile.ReadJSON(c.path(notes, key), note) == nil
}

// WriteNote keeps a small record under key.
func (c *Cache) WriteNote(key string, note any) error {
	return atomicfile.WriteJSON(c.path(notes, key), note)
}

func touch(path string) {
	_ = os.Chtimes(path, time.Time{}, time.Now()) // at worst it is evicted early
}

func (c *Cache) trim(kind Kind) {
	dir := filepath.Join(c.dir, string(kind))
	entries, _ := os.ReadDir(dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var kept int64
	for _, file := range files {
		if size := file.Sys().(*syscall.Stat_t).Blocks * 512; kept+size <= c.Limits[kind] {
			kept += size
		} else {
			os.Remove(filepath.Join(dir, file.Name()))
		}
	}
}
