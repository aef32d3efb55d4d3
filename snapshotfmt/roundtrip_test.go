package snapshotfmt_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const pageSize = snapshotfmt.PageSize

// randomBundle draws its pages from a small pool, so that they repeat within a
// file, between files and between bundles. Files have holes and odd sizes.
func randomBundle(t *testing.T, rng *rand.Rand) (*snapshotfmt.Bundle, snapshotfmt.HotSet) {
	const poolPages = 600
	pool := snapshottest.Noise(1, 1, poolPages*pageSize)
	bundle := snapshotfmt.BundleIn(t.TempDir(), &snapshotfmt.Config{Name: "random"})
	var hot snapshotfmt.HotSet
	for _, name := range snapshotfmt.FileNames() {
		f := fatal.Must(os.Create(bundle.Path(name)))
		var page int64
		for range rng.IntN(10) {
			count := 1 + rng.IntN(1<<rng.IntN(8))
			var data []byte
			switch rng.IntN(6) {
			case 0: // a hole
			case 1:
				data = make([]byte, count*pageSize)
			case 2:
				data = bytes.Repeat([]byte{byte(rng.IntN(3))}, count*pageSize)
			case 3:
				data = snapshottest.Noise(rng.Uint64(), 0, count*pageSize)
			default:
				data = pool[rng.IntN(poolPages-count)*pageSize:][:count*pageSize]
			}
			fatal.Must(f.WriteAt(data, page*pageSize))
			if rng.IntN(3) == 0 {
				hot = append(hot, snapshotfmt.Extent{File: name, Page: page, Count: 1 + rng.Int64N(int64(count))})
			}
			page += int64(count)
		}
		fatal.Check(f.Truncate(max(0, page*pageSize-rng.Int64N(2)*rng.Int64N(pageSize))))
		fatal.Check(f.Close())
	}
	rng.Shuffle(len(hot), func(i, j int) { hot[i], hot[j] = hot[j], hot[i] })
	return bundle, hot
}

func TestRandomBundlesRoundTrip(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			ctx, rng, store := t.Context(), rand.New(rand.NewPCG(seed, 0)), new(snapshottest.Store)
			var base *snapshotfmt.Base
			var seeds []snapshotfmt.Seed
			for range 3 {
				bundle, hot := randomBundle(t, rng)
				packed := fatal.Must(snapshotfmt.Pack(ctx, bundle, store, snapshotfmt.PackOptions{Hot: hot, Base: base}))
				tpl := fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest))
				for _, opts := range []snapshotfmt.UnpackOptions{{}, {Seeds: seeds}} {
					got := fatal.Must(tpl.Unpack(ctx, t.TempDir(), opts))
					snapshottest.RequireSameFiles(t, got, bundle)
					fatal.Check(got.Verify(ctx))
				}
				if got := fatal.Must(tpl.Hot(ctx)); len(got)+len(hot) > 0 && !cmp.Equal(got, hot) {
					t.Errorf("hot set is %v, want %v", got, hot)
				}
				s := fatal.Must(tpl.Stats(ctx))
				if sum := s.Rootfs + s.Scratch + s.VMState + s.Memory + s.Unused + s.Index + s.Hashes + s.Inventory; s != packed.Stats || sum != s.Total {
					t.Errorf("stats %+v add up to %d; Pack gave %+v", s, sum, packed.Stats)
				}
				base, seeds = fatal.Must(tpl.LoadBase(ctx)), []snapshotfmt.Seed{{Template: tpl, Bundle: bundle}}
			}
		})
	}
}

func TestSameInputGivesSameBytesOnAnyNumberOfCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	one := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	runtime.GOMAXPROCS(5)
	if five := snapshottest.New(t, snapshottest.Options{Pages: 1024}); one.Digest != five.Digest {
		t.Errorf("digests differ: %s and %s", one.Digest, five.Digest)
	}
}

func TestZerosAreNotStoredAndComeBackAsHoles(t *testing.T) {
	ctx, store := t.Context(), new(snapshottest.Store)
	bundle := snapshottest.NewBundle(t, snapshottest.Options{Pages: 16})
	memory := fatal.Must(os.OpenFile(bundle.Memory, os.O_WRONLY, 0))
	fatal.Must(memory.WriteAt(make([]byte, 8<<20), 1<<20))
	fatal.Must(memory.WriteAt([]byte("past 4 GiB"), 5<<30))
	fatal.Check(memory.Close())

	packed := fatal.Must(snapshotfmt.Pack(ctx, bundle, store, snapshotfmt.PackOptions{}))
	got := fatal.Must(fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest)).Unpack(ctx, t.TempDir(), snapshotfmt.UnpackOptions{}))
	fatal.Check(got.Verify(ctx))
	info := fatal.Must(os.Stat(got.Memory))
	if used := info.Sys().(*syscall.Stat_t).Blocks * 512; info.Size() != 5<<30+10 || used > 1<<20 || packed.Stats.Total > 200<<10 {
		t.Errorf("memory is %d bytes, takes %d on disk, and the template %d in the store", info.Size(), used, packed.Stats.Total)
	}
}

func TestMemoryMapAndCosts(t *testing.T) {
	first := snapshottest.New(t, snapshottest.Options{})
	second := snapshottest.New(t, snapshottest.Options{Seed: 1, Base: first})
	// Only the two quarters that are on no disk cost anything.
	if got := first.Stats.Memory / pageSize; got < 126 || got > 129 {
		t.Errorf("memory costs %d pages, want about 128", got)
	}
	want := []snapshotfmt.PageRun{
		{Kind: "hot", Count: 8}, {Kind: "disk", Count: 56}, {Kind: "hot", Count: 8},
		{Kind: "new", Count: 120}, {Kind: "zero", Count: 64},
	}
	if diff := cmp.Diff(want, fatal.Must(first.Open(t).MemoryMap(t.Context()))); diff != "" {
		t.Error(diff)
	}
	third := snapshottest.New(t, snapshottest.Options{Seed: 2, Base: second})
	want = append(want[:3], snapshotfmt.PageRun{Kind: "new", Count: 56}, snapshotfmt.PageRun{Kind: "inherited", Count: 64}, want[4])
	if diff := cmp.Diff(want, fatal.Must(third.Open(t).MemoryMap(t.Context()))); diff != "" {
		t.Error(diff)
	}
}

func TestInventoryRoundTrips(t *testing.T) {
	for _, inv := range []*snapshotfmt.Inventory{nil, {}, {
		Files:    []snapshotfmt.InventoryFile{{Path: "/a\nb", Mode: 0o644, UID: 70001, Size: 3, Digest: "sha256:00"}, {Path: "/l", Link: "a"}},
		Packages: []snapshotfmt.Package{{Name: "bash", Arch: "amd64", Version: "5.2"}},
	}} {
		ctx, store := t.Context(), new(snapshottest.Store)
		bundle := snapshottest.NewBundle(t, snapshottest.Options{Pages: 4})
		packed := fatal.Must(snapshotfmt.Pack(ctx, bundle, store, snapshotfmt.PackOptions{Inventory: inv}))
		if diff := cmp.Diff(inv, fatal.Must(fatal.Must(snapshotfmt.Open(ctx, store, packed.Manifest)).Inventory(ctx))); diff != "" {
			t.Error(diff)
		}
	}
}

// Some registries take no larger blob.
func TestPacksStayUnder64MiB(t *testing.T) {
	manifest := snapshottest.New(t, snapshottest.Options{Pages: 32 << 10}).Open(t).Manifest
	if manifest.Size() < 80<<20 {
		t.Fatalf("a template of %d bytes shows nothing", manifest.Size())
	}
	for _, layer := range manifest.Layers {
		if layer.Size > 64<<20 {
			t.Errorf("a blob has %d bytes", layer.Size)
		}
	}
}
