// Package snapshottest makes synthetic templates for tests. They are valid in
// every way, but no VMM can restore them.
package snapshottest

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Options describe a template. The same options give the same digest.
type Options struct {
	// Name is "test" by default.
	Name string
	// Seed varies the vmstate, the scratch disk and a quarter of the memory, as
	// a rebuild does, and ImageSeed the rest.
	Seed, ImageSeed uint64
	// Pages is the size of the rootfs and of the memory: 256 by default.
	Pages int
	// Platform is emulated QEMU on amd64 by default.
	Platform snapshotfmt.Platform
	// Created is a fixed day in 2025, plus Seed minutes, by default.
	Created time.Time
	// Base is inherited from, and its Store is used.
	Base *Template
}

// Template is a bundle and its stored form.
type Template struct {
	Bundle   *snapshotfmt.Bundle
	Hot      snapshotfmt.HotSet
	Manifest []byte
	Digest   digest.Digest
	Stats    snapshotfmt.Stats
	Store    *Store
}

// New makes a template. Its files are removed when the test ends.
func New(t testing.TB, opts Options) *Template {
	t.Helper()
	out := &Template{Bundle: NewBundle(t, opts), Store: new(Store)}
	pages := int64(cmp.Or(opts.Pages, 256))
	out.Hot = snapshotfmt.HotSet{
		{File: snapshotfmt.FileMemory, Page: pages / 4, Count: max(1, pages/32)},
		{File: snapshotfmt.FileRootfs, Page: pages / 2, Count: max(1, pages/32)},
		{File: snapshotfmt.FileMemory, Page: 0, Count: max(1, pages/32)},
	}
	packOpts := snapshotfmt.PackOptions{Hot: out.Hot}
	if opts.Base != nil {
		out.Store = opts.Base.Store
		base, err := opts.Base.Open(t).LoadBase(t.Context())
		fatal.If(t, err)
		packOpts.Base = base
	}
	packed, err := snapshotfmt.Pack(t.Context(), out.Bundle, out.Store, packOpts)
	fatal.If(t, err)
	out.Manifest, out.Digest, out.Stats = packed.Manifest, packed.Digest, packed.Stats
	out.Store.Traffic()
	return out
}

// Open opens the template from its Store.
func (tpl *Template) Open(t testing.TB) *snapshotfmt.Template {
	t.Helper()
	opened, err := snapshotfmt.Open(t.Context(), tpl.Store, tpl.Manifest)
	fatal.If(t, err)
	return opened
}

// NewBundle makes only the files. A quarter each of the memory is the same as
// the rootfs, varied by Seed, varied by ImageSeed, and zero.
func NewBundle(t testing.TB, opts Options) *snapshotfmt.Bundle {
	t.Helper()
	size := cmp.Or(opts.Pages, 256) * snapshotfmt.PageSize
	config := &snapshotfmt.Config{
		Name:     cmp.Or(opts.Name, "test"),
		Created:  cmp.Or(opts.Created, time.Date(2025, 1, 1, 0, int(opts.Seed%1e6), 0, 0, time.UTC)),
		Platform: opts.Platform,
		Machine:  snapshotfmt.Machine{CPUs: 1, Memory: int64(size), Disk: int64(size)},
	}
	if config.Platform.VMM == "" {
		config.Platform = snapshotfmt.Platform{Arch: "amd64", VMM: "qemu", VMMVersion: "7.2.0", SnapshotVersion: "7.2", Emulated: true}
	}
	rootfs, memory, scratch := Noise(opts.ImageSeed, 0, size), make([]byte, size), make([]byte, 64*snapshotfmt.PageSize)
	quarter := size / 4 / snapshotfmt.PageSize * snapshotfmt.PageSize
	copy(memory, rootfs[:quarter])
	copy(memory[quarter:], Noise(opts.Seed, 1, quarter))
	copy(memory[2*quarter:], Noise(opts.ImageSeed, 2, quarter))
	copy(scratch[1024:], Noise(opts.Seed, 3, 6000))

	bundle := snapshotfmt.BundleIn(t.TempDir(), config)
	fatal.If(t, os.WriteFile(bundle.Rootfs, rootfs, 0o644))
	fatal.If(t, os.WriteFile(bundle.Memory, memory, 0o644))
	fatal.If(t, os.WriteFile(bundle.Scratch, scratch, 0o644))
	fatal.If(t, os.WriteFile(bundle.VMState, Noise(opts.Seed, 4, 5000), 0o644))
	return bundle
}

// Noise returns bytes that depend only on seed and stream, and do not compress.
func Noise(seed, stream uint64, size int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	binary.LittleEndian.PutUint64(key[8:], stream)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // never fails
	return data
}

// RequireSameFiles fails the test unless two bundles hold the same bytes.
func RequireSameFiles(t testing.TB, got, want *snapshotfmt.Bundle) {
	t.Helper()
	for _, name := range append(snapshotfmt.FileNames(), snapshotfmt.FileProject) {
		if got.Path(name) == "" && want.Path(name) == "" {
			continue
		}
		a, err := os.ReadFile(got.Path(name))
		fatal.If(t, err)
		b, err := os.ReadFile(want.Path(name))
		fatal.If(t, err)
		if !bytes.Equal(a, b) {
			t.Fatalf("%s differs from %s", got.Path(name), want.Path(name))
		}
	}
}
