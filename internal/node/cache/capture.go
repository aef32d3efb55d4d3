package cache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Until its first use, the entry of a snapshot that was taken on this host has
// these in place of its memory.
const (
	captureFile = "capture.json" // written last
	baseFile    = "capture.base" // a link to the template's memory
	pagesFile   = "capture.pages"
)

type captureState struct {
	// Boot is when the files were written, with no flush.
	Boot    string           `json:"boot"`
	Stamps  map[string]stamp `json:"stamps"`
	Changed []sparse.Range   `json:"changed"`
}

func (e *entry) captureFiles() []string {
	return append(slices.DeleteFunc(e.files(), func(name string) bool { return name == snapshotfmt.FileMemory }), baseFile, pagesFile)
}

// AdoptCapture is Adopt for a capture, whose files it copies and whose template's
// it links, so it takes no longer for a larger template. If it cannot, ref is
// still brought up to date, and its first use is a pull.
func (c *Cache) AdoptCapture(ctx context.Context, ref registry.Ref, manifest []byte, capture *snapshotfmt.Capture, log *slog.Logger) error {
	err := c.adopt(ctx, ref, manifest, func(e *entry) error {
		if _, err := os.Stat(e.path(planFile)); err == nil || e.whole() {
			return nil
		}
		err := e.empty()
		if err == nil {
			err = e.takeCapture(capture)
		}
		if err != nil {
			log.Debug("the snapshot's first start will be a pull", "error", err)
			return e.empty()
		}
		return nil
	})
	if err != nil {
		// Or the tag would go on naming an earlier snapshot on this host.
		return errors.Join(fmt.Errorf("caching %s: %w", ref, err), c.Forget(ref))
	}
	return nil
}

func (e *entry) takeCapture(c *snapshotfmt.Capture) (err error) {
	state := captureState{Boot: bootID()}
	size := e.size() - e.manifest.Template.Files[snapshotfmt.FileRootfs].Data
	if free, err := e.cache.free(); err == nil && free < size+headroom {
		return errNoRoom
	}
	for _, extent := range c.Changed {
		state.Changed = append(state.Changed, sparse.Range{Offset: extent.Page * snapshotfmt.PageSize, Length: extent.Count * snapshotfmt.PageSize})
	}
	links := map[string]string{baseFile: c.Template.Memory, snapshotfmt.FileRootfs: c.Template.Rootfs}
	copies := map[string]string{snapshotfmt.FileVMState: c.VMState, snapshotfmt.FileScratch: c.Scratch}
	if c.Project != "" && c.Project == c.Template.Project {
		links[snapshotfmt.FileProject] = c.Project
	} else if c.Project != "" {
		copies[snapshotfmt.FileProject] = c.Project
	}
	for name, from := range links {
		if err := os.Link(from, e.path(name)); err != nil {
			return err
		}
	}
	for name, from := range copies {
		if err := sparse.Copy(e.path(name), from); err != nil {
			return err
		}
	}
	err = e.writePages(c.Pages, func(out, in *os.File) (err error) {
		for i := 0; i < len(state.Changed) && err == nil; i++ {
			err = sparse.CopyRange(out, in, state.Changed[i])
		}
		return err
	})
	if err != nil {
		return err
	}
	if state.Stamps, err = e.stampsOf(e.captureFiles()); err != nil {
		return err
	}
	return atomicfile.WriteJSON(e.path(captureFile), state)
}

// writePages copies from a file into the one that will be the memory.
func (e *entry) writePages(from string, write func(out, in *os.File) error) error {
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(e.path(pagesFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(out.Truncate(e.manifest.Template.Files[snapshotfmt.FileMemory].Size), write(out, in), out.Close())
}

func copyAround(out, in *os.File, changed []sparse.Range) error {
	for data, err := range sparse.Data(in) {
		for _, r := range data.Without(changed) {
			if err == nil {
				err = sparse.CopyRange(out, in, r)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// assemble makes the entry whole from an adopted capture, if it has a sound one.
func (e *entry) assemble(ctx context.Context, log *slog.Logger) (whole bool, err error) {
	if _, err := os.Stat(e.path(captureFile)); err != nil {
		return false, nil //nolint:nilerr // it is pulled
	}
	err = e.locked(ctx, func() error {
		var state captureState
		if whole = e.whole(); whole || !readJSON(e.path(captureFile), &state) {
			return nil
		}
		if stamps, err := e.stampsOf(e.captureFiles()); err != nil || state.Boot != bootID() || !maps.Equal(stamps, state.Stamps) {
			return e.empty()
		}
		err := e.writePages(e.path(baseFile), func(out, in *os.File) error { return copyAround(out, in, state.Changed) })
		if err == nil {
			err = os.Rename(e.path(pagesFile), e.path(snapshotfmt.FileMemory))
		}
		if err == nil {
			err = e.openToVMMs()
		}
		if err == nil {
			err = e.markWhole(wholeState{Unflushed: bootID()})
		}
		if whole = err == nil; !whole {
			return errors.Join(err, e.empty())
		}
		return e.remove(captureFile, baseFile)
	})
	if whole {
		e.cache.trim(log)
	}
	return whole, e.cache.explainFullDisk(err)
}

// Held is a template's entry, which stays until Close.
type Held struct {
	Dir string
	// Bundle is nil unless the template is whole.
	Bundle *snapshotfmt.Bundle
	*os.File
}

// Hold returns the entry of the template d as it is, or nil if there is none.
func (c *Cache) Hold(d digest.Digest) *Held {
	if d.Validate() != nil {
		return nil
	}
	e, err := c.openEntry(d)
	if err != nil {
		return nil
	}
	held := &Held{Dir: e.dir, File: e.hold}
	if e.whole() {
		held.Bundle = e.bundle()
	}
	return held
}
