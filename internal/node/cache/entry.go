package cache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// What a snapshot of a sandbox needs from its template's directory, besides the
// template's files. HashesFile is there once a snapshot has been taken.
const (
	ManifestFile = "manifest.json"
	IndexFile    = "index"
	HashesFile   = "hashes"
)

// What else an entry's directory holds.
const (
	hotFile       = "hot"
	wholeFile     = "whole.json" // exists once the four files are complete
	planFile      = "plan.json"  // exists until then, with the journal
	journalFile   = "journal"
	seenFile      = "seen" // touched when the store last had an unfinished entry's manifest
	signaturesDir = "signatures"
	spareDir      = "spare"
	fillLock      = "fill.lock"  // held while downloading
	stateLock     = "state.lock" // held to change the plan or whole.json
)

// entry is one template in the cache, held so that it is not evicted.
type entry struct {
	cache    *Cache
	dir      string
	hold     *os.File // the directory, with a shared lock
	raw      []byte
	manifest *snapshotfmt.Manifest
}

func (e *entry) path(elem ...string) string { return filepath.Join(e.dir, filepath.Join(elem...)) }

func (e *entry) bundle() *snapshotfmt.Bundle { return snapshotfmt.BundleIn(e.dir, e.manifest.Template) }

func (e *entry) files() []string { return e.manifest.Template.FileNames() }

func (e *entry) close() { e.hold.Close() }

// openEntry returns an error that wraps os.ErrNotExist if there is none, or if
// its manifest is damaged.
func (c *Cache) openEntry(d digest.Digest) (*entry, error) {
	e := &entry{cache: c, dir: c.path(entriesDir, d.Encoded())}
	var err error
	if e.hold, err = flock.Open(e.dir, flock.Shared); err != nil {
		return nil, err
	}
	if e.raw, err = os.ReadFile(e.path(ManifestFile)); err == nil {
		if e.manifest, err = snapshotfmt.ParseManifest(e.raw); err != nil || e.manifest.Digest != d {
			err = fmt.Errorf("the manifest in %s is damaged: %w", e.dir, os.ErrNotExist)
		}
	}
	if err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

// createEntry opens the entry for a manifest, making it if need be.
func (c *Cache) createEntry(raw []byte) (*entry, error) {
	manifest, err := snapshotfmt.ParseManifest(raw)
	if err != nil {
		return nil, err
	}
	if e, err := c.openEntry(manifest.Digest); err == nil {
		return e, nil
	}
	e := &entry{cache: c, dir: c.path(entriesDir, manifest.Digest.Encoded()), raw: raw, manifest: manifest}
	for e.hold == nil {
		if err := os.MkdirAll(e.dir, 0o700); err != nil {
			return nil, err
		}
		// An eviction may come between the two steps.
		if e.hold, err = flock.Open(e.dir, flock.Shared); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	if err := atomicfile.WriteUnflushed(e.path(ManifestFile), raw); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

// touch records a use, for eviction's order.
func (e *entry) touch() { _ = os.Chtimes(e.path(ManifestFile), time.Time{}, time.Now()) }

// wholeState vouches for the four files without a read of them.
type wholeState struct {
	// Stamps show a file that was written to or replaced since.
	Stamps map[string]stamp `json:"stamps"`
	// Unflushed is the boot in which the files were written, until they are known
	// to be on disk. In another boot they are hashed before they are used.
	Unflushed string `json:"unflushed,omitempty"`
	// Hashed says that the files were compared with the config. Verified frames
	// do not show that: a config can claim another template's file.
	Hashed bool `json:"hashed,omitempty"`
}

type stamp struct {
	Inode    uint64 `json:"inode"`
	Size     int64  `json:"size"`
	Modified int64  `json:"modified"`
}

func (e *entry) stamps() (map[string]stamp, error) { return e.stampsOf(e.files()) }

func (e *entry) stampsOf(names []string) (map[string]stamp, error) {
	stamps := make(map[string]stamp)
	for _, name := range names {
		info, err := os.Stat(e.path(name))
		if err != nil {
			return nil, err
		}
		stamps[name] = stamp{info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano()}
	}
	return stamps, nil
}

// whole reports whether the files are complete and unchanged, without hashing.
func (e *entry) whole() bool {
	var state wholeState
	if !readJSON(e.path(wholeFile), &state) || state.Unflushed != "" && state.Unflushed != bootID() {
		return false
	}
	stamps, err := e.stamps()
	return err == nil && maps.Equal(stamps, state.Stamps)
}

// usable is whole, with a second chance for files that were complete once, and
// have since been through a reboot, a copy or a change: their digests decide.
// A file that fails is reported to log, and the entry is emptied.
func (e *entry) usable(ctx context.Context, log *slog.Logger) (bool, error) {
	if e.whole() {
		return true, nil
	}
	unlock, err := flock.Wait(ctx, e.path(stateLock), os.O_CREATE, nil)
	if err != nil {
		return false, err
	}
	defer unlock.Close()
	if _, err := os.Stat(e.path(wholeFile)); err != nil || e.whole() {
		return err == nil, nil
	}
	err = e.bundle().Verify(ctx)
	if errors.Is(err, snapshotfmt.ErrCorrupt) || errors.Is(err, os.ErrNotExist) {
		log.Warn("dropping the cached copy of "+e.manifest.Template.Name, "error", err)
		return false, e.empty()
	}
	if err != nil {
		return false, err
	}
	return true, e.markWhole(wholeState{Hashed: true})
}

// markWhole flushes the files, unless state says otherwise. It needs the state lock.
func (e *entry) markWhole(state wholeState) (err error) {
	if state.Unflushed == "" {
		err = e.flush()
	}
	if err == nil {
		state.Stamps, err = e.stamps()
	}
	if err == nil {
		err = atomicfile.WriteJSON(e.path(wholeFile), state)
	}
	if err != nil {
		return err
	}
	return e.remove(planFile, journalFile)
}

func (e *entry) flush() error {
	for _, name := range append(e.files(), ManifestFile) {
		if err := atomicfile.Flush(e.path(name)); err != nil {
			return err
		}
	}
	return nil
}

// makeDurable flushes a whole entry, so that it serves at once after a reboot.
func (e *entry) makeDurable(ctx context.Context) error {
	var state wholeState
	if !readJSON(e.path(wholeFile), &state) || state.Unflushed == "" {
		return nil
	}
	return e.locked(ctx, func() error {
		if !e.whole() || !readJSON(e.path(wholeFile), &state) {
			return nil
		}
		return e.markWhole(wholeState{Hashed: state.Hashed})
	})
}

// empty unlinks the files, so sandboxes that run on them are not disturbed. It
// needs the state lock.
func (e *entry) empty() error {
	return e.remove(append([]string{wholeFile, planFile, journalFile, spareDir, captureFile, baseFile, pagesFile}, e.files()...)...)
}

func (e *entry) remove(names ...string) error {
	for _, name := range names {
		if err := os.RemoveAll(e.path(name)); err != nil {
			return err
		}
	}
	return nil
}

// locked runs change with the state lock.
func (e *entry) locked(ctx context.Context, change func() error) error {
	unlock, err := flock.Wait(ctx, e.path(stateLock), os.O_CREATE, nil)
	if err != nil {
		return err
	}
	defer unlock.Close()
	return change()
}
