// Package capture is the directory in which a running sandbox is saved: for a
// fork or a snapshot, for a moment; for a pause, until it is resumed. It is
// described in docs/snapshots.md.
package capture

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// version is that of a paused sandbox's directory.
const version = 1

// What the directory holds, with the device state, the scratch disk and any
// project drive under their names in a bundle.
const (
	recordFile  = "capture.json"
	pagesFile   = "memory.pages"
	templateDir = "template"
	// SnapshotsFile remembers the sandbox's last snapshot under each name.
	SnapshotsFile = "snapshots.json"
)

// Capture describes a saved sandbox.
type Capture struct {
	Dir     string `json:"-"`
	Version int    `json:"version"`
	// Config is the template's, with the sandbox's variables, user and directory.
	Config   *snapshotfmt.Config `json:"config"`
	Template Template            `json:"template"`
	// Changed are the ranges of memory that differ from the template's, however
	// many forks and resumes lie between.
	Changed []sparse.Range `json:"changed"`
	// Options are the grants that a fork or a resume on this host may keep.
	Options sandbox.StartOptions `json:"options"`
	Expires time.Time            `json:"expires,omitzero"`
	// Authorities are the CAs that its programs trust. They are never stored with a snapshot.
	Authorities inject.Authorities `json:"authorities,omitempty"`
	// Secret names one whose value the guest has kept a copy of.
	Secret string `json:"secret,omitempty"`
	// VolumeTime is when the state volume was last written. Memory and volume are a pair.
	VolumeTime time.Time     `json:"volumeTime,omitzero"`
	Stopped    time.Duration `json:"stoppedNanos"`
}

// Template is what a sandbox, or its first ancestor, was restored from.
type Template struct {
	// Ref names it by digest, in the store that it came from.
	Ref    string              `json:"ref"`
	Config *snapshotfmt.Config `json:"config"`
}

// Read returns the capture in dir.
func Read(dir string) (*Capture, error) {
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err != nil {
		return nil, err
	}
	c := &Capture{Dir: dir}
	switch err := json.Unmarshal(data, c); {
	case c.Version > version:
		return nil, errkind.Mark(fmt.Errorf("it was saved in format %d, and this release reads %d: upgrade sbxkit", c.Version, version), errkind.ErrIncompatible)
	case err != nil || c.Config == nil || c.Config.Sandbox == nil || c.Template.Config == nil:
		return nil, fmt.Errorf("%s is damaged: %w", filepath.Join(dir, recordFile), cmp.Or(err, errkind.ErrCorrupt))
	}
	return c, nil
}

// Write completes the directory.
func (c *Capture) Write() error {
	c.Version = version
	return atomicfile.WriteJSON(filepath.Join(c.Dir, recordFile), c) // the old one may be a link to another capture's
}

// Path returns the path of one of the capture's own files, by its name in a bundle.
func (c *Capture) Path(name string) string {
	if name == snapshotfmt.FileMemory {
		name = pagesFile
	}
	return filepath.Join(c.Dir, name)
}

// Bundle returns the capture's files. Memory holds only the Changed ranges, and
// Rootfs is empty.
func (c *Capture) Bundle() snapshotfmt.Bundle {
	b := snapshotfmt.Bundle{
		Config: c.Config, Memory: c.Path(snapshotfmt.FileMemory), VMState: c.Path(snapshotfmt.FileVMState), Scratch: c.Path(snapshotfmt.FileScratch),
	}
	if c.Config.Sandbox.Project {
		b.Project = c.Path(snapshotfmt.FileProject)
	}
	return b
}

// Inherit adds the pages that had changed before the sandbox was restored from
// parent, and have not changed since.
func (c *Capture) Inherit(parent *Capture) error {
	from, err := os.Open(parent.Path(snapshotfmt.FileMemory))
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(c.Path(snapshotfmt.FileMemory), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	buf := make([]byte, 1<<20)
	for r := range without(parent.Changed, c.Changed) {
		if _, err = io.CopyBuffer(io.NewOffsetWriter(to, r.Offset), io.NewSectionReader(from, r.Offset, r.Length), buf); err != nil {
			break
		}
	}
	c.Changed, c.Secret = sparse.Union(slices.Concat(parent.Changed, c.Changed), 0), parent.Secret
	return errors.Join(err, to.Close())
}

// without yields the parts of ranges that lie in none of holes. Both are ascending.
func without(ranges, holes []sparse.Range) iter.Seq[sparse.Range] {
	return func(yield func(sparse.Range) bool) {
		for _, r := range ranges {
			for at := r.Offset; at < r.End(); {
				for len(holes) > 0 && holes[0].End() <= at {
					holes = holes[1:]
				}
				end, next := r.End(), r.End()
				if len(holes) > 0 && holes[0].Offset < end {
					end, next = holes[0].Offset, holes[0].End()
				}
				if end > at && !yield(sparse.Range{Offset: at, Length: end - at}) {
					return
				}
				at = next
			}
		}
	}
}

// Search notes a secret whose value is in the capture.
func (c *Capture) Search(secrets *redact.Set) error {
	b, search := c.Bundle(), secrets.Pages()
	pages, err := os.Open(b.Memory)
	if err != nil {
		return err
	}
	defer pages.Close()
	err = secrets.Scan(strings.NewReader(fmt.Sprint(c.Config.Process.Env, c.Config.Sandbox.Labels)))
	for _, scan := range []func() error{
		func() error { return search.ScanFile(b.Scratch) },
		func() error { return search.Scan(pages, c.Changed) },
		func() error { return search.ScanFile(b.VMState) },
	} {
		if err == nil {
			err = scan()
		}
	}
	if leak, found := errors.AsType[*redact.LeakError](err); found {
		c.Secret, err = leak.ID, nil
	}
	return err
}
