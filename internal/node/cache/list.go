package cache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Info describes a template in the cache.
type Info struct {
	Digest digest.Digest `json:"digest"`
	Name   string        `json:"name"`
	// Refs are the references that named it when they were last resolved.
	Refs []string `json:"refs"`
	// Size is its space on disk, with files that it shares counted in full.
	Size     int64     `json:"size"`
	LastUsed time.Time `json:"lastUsed"`
	// Whole is false until its pull has ended.
	Whole  bool `json:"whole"`
	InUse  bool `json:"inUse"`
	Wanted bool `json:"wanted"`

	files map[uint64]int64 // sizes, by inode
	// captured is for a snapshot that was taken here, and is as good as whole.
	captured bool
}

// List describes the cache's templates, least recently used first.
func (c *Cache) List() ([]Info, error) {
	digests, err := c.digests()
	refs, refsErr := c.refs()
	if err := errors.Join(err, refsErr); err != nil {
		return nil, err
	}
	infos, wanted := []Info{}, c.wanted()
	for _, d := range digests {
		info := Info{Digest: d, Refs: append([]string{}, refs[d]...), Wanted: slices.Contains(wanted, d), files: make(map[uint64]int64)}
		slices.Sort(info.Refs)
		if info.read(c.path(entriesDir, d.Encoded())) {
			infos = append(infos, info)
		}
	}
	slices.SortStableFunc(infos, func(a, b Info) int { return a.LastUsed.Compare(b.LastUsed) })
	return infos, nil
}

// read returns false if the entry has gone. It describes a damaged one as far
// as it can, so that it can be removed.
func (info *Info) read(dir string) bool {
	probe, err := flock.Open(dir, flock.TryExclusive)
	if errors.Is(err, os.ErrNotExist) {
		return false
	}
	if info.InUse = err != nil; !info.InUse {
		probe.Close()
	}
	raw, _ := os.ReadFile(filepath.Join(dir, ManifestFile))
	if m, err := snapshotfmt.ParseManifest(raw); err == nil {
		info.Name = m.Template.Name
	}
	_ = filepath.Walk(dir, func(path string, file fs.FileInfo, err error) error {
		if err != nil || !file.Mode().IsRegular() {
			return nil //nolint:nilerr // a file that has gone takes no space
		}
		stat := file.Sys().(*syscall.Stat_t)
		info.files[stat.Ino] = stat.Blocks * 512
		info.Size += stat.Blocks * 512
		switch path {
		case filepath.Join(dir, ManifestFile):
			info.LastUsed = file.ModTime()
		case filepath.Join(dir, wholeFile):
			info.Whole = true
		case filepath.Join(dir, captureFile):
			info.captured = true
		}
		return nil
	})
	return true
}

// totalSize counts each shared file once.
func totalSize(infos []Info) (total int64) {
	seen := make(map[uint64]bool)
	for _, info := range infos {
		for inode, size := range info.files {
			if !seen[inode] {
				seen[inode], total = true, total+size
			}
		}
	}
	return total
}

// Verdict is what Verify found of one template.
type Verdict struct {
	Info
	// Damage is empty for a template that is sound.
	Damage string `json:"damage,omitempty"`
}

// Verify hashes every whole template, and drops the files of those that are
// damaged, so that their next use pulls them again.
func (c *Cache) Verify(ctx context.Context) ([]Verdict, error) {
	infos, err := c.List()
	if err != nil {
		return nil, err
	}
	verdicts := []Verdict{}
	for _, info := range infos {
		if !info.Whole {
			continue
		}
		verdict := Verdict{Info: info}
		if verdict.Damage, err = c.verify(ctx, info.Digest); err != nil {
			return verdicts, err
		}
		verdicts = append(verdicts, verdict)
	}
	return verdicts, nil
}

func (c *Cache) verify(ctx context.Context, d digest.Digest) (damage string, err error) {
	e, err := c.openEntry(d)
	if err != nil {
		_, evictErr := c.evict(d)
		return err.Error(), evictErr
	}
	defer e.close()
	err = e.bundle().Verify(ctx)
	if errors.Is(err, snapshotfmt.ErrCorrupt) || errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.EIO) {
		return err.Error(), e.locked(ctx, e.empty)
	}
	return "", err
}
