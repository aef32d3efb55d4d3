// Package cache keeps a host's templates as plain files, ready to restore.
// Any number of processes may use one cache at once, and any may be killed.
// docs/hosts.md describes what is on disk.
package cache

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/config"
)

// layoutVersion names the cache's directory, so that releases which lay it out
// differently can share a host.
const layoutVersion = "v1"

// What a cache holds.
const (
	entriesDir = "entries"     // one for each template, named by its digest
	refsDir    = "refs"        // what each reference named when last asked
	wantedFile = "wanted.json" // the templates that are never evicted
	mountsDir  = "mounts"      // apart from the entries, so that no removal walks into one

	trashPrefix = "trash-" // of an entry that is being removed
)

// Cache is a host's cache of templates. It needs no closing.
type Cache struct {
	dirs   home.Dirs
	config config.Config
}

// Open returns the cache in dirs. It touches nothing on disk.
func Open(dirs home.Dirs, config config.Config) *Cache { return &Cache{dirs, config} }

func (c *Cache) path(elem ...string) string {
	return filepath.Join(c.dirs.Templates(), layoutVersion, filepath.Join(elem...))
}

// digests lists the entries, whole or not.
func (c *Cache) digests() ([]digest.Digest, error) {
	names, err := c.list(entriesDir)
	var digests []digest.Digest
	for _, name := range names {
		if d := digest.NewDigestFromEncoded(digest.SHA256, name); d.Validate() == nil {
			digests = append(digests, d)
		}
	}
	return digests, err
}

func (c *Cache) list(dir string) ([]string, error) {
	entries, err := os.ReadDir(c.path(dir))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names, err
}

// readJSON takes a damaged record for none. They are not flushed, since that can
// wait for all that a pull has written.
func readJSON(path string, value any) bool { return atomicfile.ReadJSON(path, value) == nil }

// bootID changes whenever writes that were not flushed may have been lost.
func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return "boot " + string(id)
}
