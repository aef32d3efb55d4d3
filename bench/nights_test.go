package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const pageSize = snapshotfmt.PageSize

// eachPage visits the non-zero pages of a file.
func eachPage(b *testing.B, path string, visit func(offset int64, page []byte)) {
	f, err := os.Open(path)
	fatal.If(b, err)
	defer f.Close()
	page, zero := make([]byte, pageSize), make([]byte, pageSize)
	for r, err := range sparse.Data(f) {
		fatal.If(b, err)
		for offset := r.Offset; offset+pageSize <= r.End(); offset += pageSize {
			_, err := f.ReadAt(page, offset)
			if fatal.If(b, err); !bytes.Equal(page, zero) {
				visit(offset, page)
			}
		}
	}
}

// stamp makes a page a new one that compresses just as well.
func stamp(page []byte, n uint32) {
	binary.LittleEndian.PutUint32(page, binary.LittleEndian.Uint32(page)+n*0x9e3779b9)
}

// repeatStamped writes copies of a file end to end, no two with a page in common.
func repeatStamped(b *testing.B, dst, src string, copies int64) {
	out, err := os.Create(dst)
	fatal.If(b, err)
	defer out.Close()
	size := sizeOf(b, src)
	eachPage(b, src, func(offset int64, page []byte) {
		for i := range copies {
			stamp(page, 1)
			_, err := out.WriteAt(page, i*size+offset)
			fatal.If(b, err)
		}
	})
	fatal.If(b, out.Truncate(copies*size))
}

// drift changes copies of real files as time would. Equal pages change together,
// so that the guest's page cache keeps matching its disk.
type drift struct {
	b      *testing.B
	seed   maphash.Seed
	copies map[uint64][]pagePlace
}

type pagePlace struct {
	file   *os.File
	offset int64
}

// add copies a file, and returns the copy's path and its pages' identities.
func (d *drift) add(src string) (path string, pages []uint64) {
	path = filepath.Join(d.b.TempDir(), filepath.Base(src))
	fatal.If(d.b, sparse.Copy(path, src))
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	fatal.If(d.b, err)
	d.b.Cleanup(func() { f.Close() })
	eachPage(d.b, path, func(offset int64, page []byte) {
		id := maphash.Bytes(d.seed, page)
		pages, d.copies[id] = append(pages, id), append(d.copies[id], pagePlace{f, offset})
	})
	return path, pages
}

// change replaces a run of pages, which is the given share of all.
func (d *drift) change(rng *rand.Rand, pages []uint64, share float64) {
	count, word := int(share*float64(len(pages))), make([]byte, 4)
	for _, id := range slices.Compact(slices.Sorted(slices.Values(pages[rng.IntN(len(pages)-count):][:count]))) {
		for _, place := range d.copies[id] {
			_, err := place.file.ReadAt(word, place.offset)
			fatal.If(d.b, err)
			stamp(word, 1)
			_, err = place.file.WriteAt(word, place.offset)
			fatal.If(d.b, err)
		}
	}
}

// withoutPacks is all that the next night's build reads.
type withoutPacks struct{ snapshottest.Store }

func (s *withoutPacks) PutBlob(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	if desc.MediaType == snapshotfmt.MediaTypePack {
		return nil
	}
	return s.Store.PutBlob(ctx, desc, open)
}

// The nights take turns between two real snapshots with their real hot sets.
// Each night also replaces 0.5% of the rootfs, in two places, and 0.5% of memory.
func BenchmarkSixtyNights(b *testing.B) {
	builds := []*built{openBuilt(b, shipped(b, "chromium")), openBuilt(b, chromiumRebuilt(b))}
	d := &drift{b: b, seed: maphash.MakeSeed(), copies: make(map[uint64][]pagePlace)}
	var bundles [2]snapshotfmt.Bundle
	var diskPages, memoryPages [2][]uint64
	for i, t := range builds {
		bundles[i] = *snapshotfmt.BundleIn(t.dir, &snapshotfmt.Config{Name: "nightly"})
		bundles[i].Rootfs, diskPages[i] = d.add(t.bundle.Rootfs)
		bundles[i].Memory, memoryPages[i] = d.add(t.bundle.Memory)
	}

	rng, store := rand.New(rand.NewPCG(60, 0)), new(withoutPacks)
	var base *snapshotfmt.Base
	var largest snapshotfmt.Stats
	var uploads []int64
	var hotRequests int
	var hotShare float64
	for night := range 61 {
		i := night % 2
		d.change(rng, diskPages[i], 0.0025)
		d.change(rng, diskPages[i], 0.0025)
		d.change(rng, memoryPages[i], 0.005)
		packed, err := snapshotfmt.Pack(b.Context(), &bundles[i], store, snapshotfmt.PackOptions{Hot: builds[i].hot, Base: base})
		fatal.If(b, err)
		template, err := snapshotfmt.Open(b.Context(), store, packed.Manifest)
		fatal.If(b, err)
		s := packed.Stats
		base, uploads = loadBase(b, template), append(uploads, s.New)
		hotRequests, hotShare = max(hotRequests, s.HotRequests), max(hotShare, float64(s.HotBytes+s.Index)/float64(s.Total))
		if s.Total > largest.Total {
			largest = s
		}
	}
	unshared, err := snapshotfmt.Pack(b.Context(), &bundles[0], store, snapshotfmt.PackOptions{Hot: builds[0].hot})
	fatal.If(b, err)
	compareSizes(b, "Largest of 60 nightly builds", largest.Total, "unshared", unshared.Stats.Total, 1.15)
	// A registry's greeting, token, manifest, signature and index take the others.
	bound(b, "Most requests for their hot sets", fmt.Sprint(hotRequests), "8", hotRequests <= 8)
	bound(b, "Largest share that a cold start reads", fmt.Sprintf("%.1f%%", 100*hotShare), "15%", hotShare <= 0.15)
	uploads = slices.Sorted(slices.Values(uploads[1:]))
	figure(b, "Their uploads, median and largest", units.FormatSize(uploads[30])+", "+units.FormatSize(uploads[59]))
}
