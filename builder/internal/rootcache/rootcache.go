// Package rootcache keeps root filesystems between builds.
//
// An entry is a directory that appears by a rename. A build reads it through a
// hard link of its own, so eviction needs no lock.
package rootcache

import (
	"encoding/gob"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/rootfs"
)

const (
	maxEntries = 8
	imageName  = "rootfs.ext4"
	// Gob, since JSON would alter file names that are not UTF-8. A key covers
	// the release that wrote the entry.
	resultName = "result.gob"
)

// Cache is a directory that any number of builds may share.
type Cache struct {
	Dir string
	// Limit bounds the entries' bytes. The newest stays whatever its size.
	Limit int64
}

// Get links the filesystem that is kept under key to path, and reports whether it could.
func (c Cache) Get(key digest.Digest, path string) (*rootfs.Result, bool) {
	entry := filepath.Join(c.Dir, key.Encoded())
	f, err := os.Open(filepath.Join(entry, resultName))
	if err != nil {
		return nil, false
	}
	defer f.Close()
	var result rootfs.Result
	if gob.NewDecoder(f).Decode(&result) != nil || size(entry) != result.Size || os.Link(filepath.Join(entry, imageName), path) != nil {
		return nil, false
	}
	// The file's own time must stay, since another build may be packing it.
	_ = os.Chtimes(entry, time.Time{}, time.Now()) // at worst it is evicted early
	return &result, true
}

// Put keeps the filesystem at path under key, and evicts the least recently
// used. It works in scratch, a directory on the cache's filesystem.
func (c Cache) Put(key digest.Digest, path string, result *rootfs.Result, scratch string) error {
	staged, err := os.MkdirTemp(scratch, "")
	if err != nil {
		return err
	}
	entry := filepath.Join(c.Dir, key.Encoded())
	err = errors.Join(
		os.Link(path, filepath.Join(staged, imageName)),
		atomicfile.Write(filepath.Join(staged, resultName), func(f *os.File) error { return gob.NewEncoder(f).Encode(result) }),
		os.MkdirAll(c.Dir, 0o700),
		os.RemoveAll(entry), // it is damaged, or another build's with the same bytes
	)
	if err == nil {
		err = os.Rename(staged, entry)
	}
	c.trim()
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func (c Cache) trim() {
	entries, _ := os.ReadDir(c.Dir)
	var infos []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			infos = append(infos, info)
		}
	}
	slices.SortFunc(infos, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var total int64
	for i, info := range infos {
		entry := filepath.Join(c.Dir, info.Name())
		if total += size(entry); i >= maxEntries || i > 0 && total > c.Limit {
			os.RemoveAll(entry)
		}
	}
}

func size(entry string) int64 {
	info, err := os.Stat(filepath.Join(entry, imageName))
	if err != nil {
		return 0
	}
	return info.Size()
}
