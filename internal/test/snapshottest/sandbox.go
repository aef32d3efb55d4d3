package snapshottest

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Sandbox stands for a running clone. Write to its slices, and then Save it.
type Sandbox struct {
	Memory, Scratch, VMState []byte
	// Project is nil unless one is mounted.
	Project []byte

	template snapshotfmt.Bundle
	restored []byte
}

// Restore reads a bundle.
func Restore(t testing.TB, template snapshotfmt.Bundle) *Sandbox {
	t.Helper()
	read := func(path string) []byte {
		if path == "" {
			return nil
		}
		data, err := os.ReadFile(path)
		fatal.If(t, err)
		return data
	}
	s := &Sandbox{read(template.Memory), read(template.Scratch), read(template.VMState), read(template.Project), template, nil}
	s.restored = bytes.Clone(s.Memory)
	return s
}

// Saved is a sandbox at one moment.
type Saved struct {
	// Bundle is what a snapshot of it must unpack to.
	*snapshotfmt.Bundle
	// Pages holds the Changed ranges of its memory.
	Pages   string
	Changed []sparse.Range
}

// Save writes the sandbox's files to a new directory.
func (s *Sandbox) Save(t testing.TB) Saved {
	t.Helper()
	dir := t.TempDir()
	saved := Saved{Bundle: snapshotfmt.BundleIn(dir, s.template.Config), Pages: filepath.Join(dir, "pages")}
	if saved.Rootfs = s.template.Rootfs; s.Project != nil {
		saved.Project = filepath.Join(dir, snapshotfmt.FileProject)
		fatal.If(t, os.WriteFile(saved.Project, s.Project, 0o600))
	}
	for path, data := range map[string][]byte{saved.Memory: s.Memory, saved.Scratch: s.Scratch, saved.VMState: s.VMState} {
		fatal.If(t, os.WriteFile(path, data, 0o600))
	}
	pages, err := os.Create(saved.Pages)
	fatal.If(t, err)
	defer pages.Close()
	offset := int64(0)
	for page := range slices.Chunk(s.Memory, snapshotfmt.PageSize) {
		if !bytes.HasPrefix(s.restored[offset:], page) {
			_, err := pages.WriteAt(page, offset)
			fatal.If(t, err)
			saved.Changed = append(saved.Changed, sparse.Range{Offset: offset, Length: snapshotfmt.PageSize})
		}
		offset += snapshotfmt.PageSize
	}
	saved.Changed = sparse.Union(saved.Changed, 0)
	return saved
}
