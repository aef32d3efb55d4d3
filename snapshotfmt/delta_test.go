package snapshotfmt_test

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestRebuildReadsNoPackAndPullsWhatItPushed(t *testing.T) {
	ctx := t.Context()
	old := snapshottest.New(t, snapshottest.Options{Pages: 2048})
	store, bundle := old.Store, snapshottest.NewBundle(t, snapshottest.Options{Pages: 2048})
	// A package early in the tree moves everything after it.
	added := snapshottest.Noise(9, 9, 100*pageSize)
	fatal.Check(os.WriteFile(bundle.Rootfs, append(added, fatal.Must(os.ReadFile(bundle.Rootfs))...), 0o644))

	base := fatal.Must(old.Open(t).LoadBase(ctx))
	if read := store.Traffic().ReadBytes; read > old.Stats.Index+old.Stats.Hashes {
		t.Errorf("loading the base read %d bytes", read)
	}
	packed := fatal.Must(snapshotfmt.Pack(ctx, bundle, store, snapshotfmt.PackOptions{Base: base}))
	pushed := store.Traffic().PutBytes
	if pushed != packed.Stats.New || pushed > int64(len(added))*11/10 {
		t.Errorf("pushed %d bytes (stats say %d) for %d new ones", pushed, packed.Stats.New, len(added))
	}
	var inherited int64
	for _, desc := range packed.Inherited {
		inherited += desc.Size
	}
	if inherited != packed.Stats.Inherited {
		t.Errorf("the inherited blobs are %d bytes, and stats say %d", inherited, packed.Stats.Inherited)
	}

	seed := snapshotfmt.Seed{Template: old.Open(t), Bundle: old.Bundle}
	predicted := fatal.Must(fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest)).FetchSize(ctx, seed.Template))
	store.Traffic()
	dir := t.TempDir()
	opts := snapshotfmt.UnpackOptions{Seeds: []snapshotfmt.Seed{seed}, Have: []string{snapshotfmt.FileMemory, snapshotfmt.FileVMState, snapshotfmt.FileScratch}}
	for _, name := range opts.Have {
		fatal.Check(os.Link(old.Bundle.Path(name), filepath.Join(dir, name)))
	}
	got := fatal.Must(fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest)).Unpack(ctx, dir, opts))
	snapshottest.RequireSameFiles(t, got, bundle)
	if pulled := store.Traffic().ReadBytes; pulled > pushed || pulled != predicted {
		t.Errorf("pulled %d bytes; pushed %d; FetchSize said %d", pulled, pushed, predicted)
	}
}

// Each night replaces some of the disk and of the memory, and moves some of the
// hot set. bench/ does the same with a real template's pages.
func TestSixtyNightsStaySmallAndQuickToStart(t *testing.T) {
	const pages = 512
	ctx, rng, store := t.Context(), rand.New(rand.NewPCG(1, 2)), new(snapshottest.Store)
	bundle := snapshottest.NewBundle(t, snapshottest.Options{Pages: pages})
	scribble := func(path string, count int) {
		f := fatal.Must(os.OpenFile(path, os.O_WRONLY, 0))
		fatal.Must(f.WriteAt(snapshottest.Noise(rng.Uint64(), 0, count*pageSize), rng.Int64N(pages*3/4-int64(count))*pageSize))
		fatal.Check(f.Close())
	}
	hot := make(snapshotfmt.HotSet, 80)
	var base *snapshotfmt.Base
	var uploaded, fresh int64
	for night := range 60 {
		scribble(bundle.Rootfs, 8)
		scribble(bundle.Memory, 16)
		for i := range hot {
			if night == 0 || rng.IntN(20) == 0 {
				hot[i] = snapshotfmt.Extent{File: snapshotfmt.FileMemory, Page: rng.Int64N(pages), Count: 1}
			}
		}
		opts := snapshotfmt.PackOptions{Hot: hot, Base: base}.Shrunk(256<<10, 16)
		packed := fatal.Must(snapshotfmt.Pack(ctx, bundle, store, opts))
		tpl := fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest))
		base, uploaded = fatal.Must(tpl.LoadBase(ctx)), uploaded+packed.Stats.New
		if night%10 != 9 {
			continue
		}
		alone := fatal.Must(snapshotfmt.Pack(ctx, bundle, new(snapshottest.Store), snapshotfmt.PackOptions{Hot: hot})).Stats
		fresh = alone.Total
		if s := packed.Stats; s.Total > alone.Total*115/100 || s.HotRequests > 5 || s.HotBytes > alone.HotBytes*135/100 {
			t.Errorf("night %d: %+v; unshared it is %+v", night, s, alone)
		}
		snapshottest.RequireSameFiles(t, fatal.Must(tpl.Unpack(ctx, t.TempDir(), snapshotfmt.UnpackOptions{})), bundle)
	}
	if uploaded/60 > fresh/4 {
		t.Errorf("a night uploads %d bytes, of %d", uploaded/60, fresh)
	}
}

func TestPacksGrowToKeepTheManifestWithinItsLayers(t *testing.T) {
	bundle := snapshottest.NewBundle(t, snapshottest.Options{Pages: 4})
	data := make([]byte, 1000*pageSize) // 500 frames of distinct pages
	for page := range len(data) / pageSize {
		data[page*pageSize], data[page*pageSize+1], data[page*pageSize+2] = 1, byte(page), byte(page>>8)
	}
	fatal.Check(os.WriteFile(bundle.Rootfs, data, 0o644))
	packed := fatal.Must(snapshotfmt.Pack(t.Context(), bundle, new(snapshottest.Store), snapshotfmt.PackOptions{}.Shrunk(1, 2)))
	if n := packed.Stats.Packs; n < 60 || n > 96 {
		t.Errorf("got %d packs", n)
	}
}
