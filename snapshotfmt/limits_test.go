package snapshotfmt

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

func TestIndexesPastALimit(t *testing.T) {
	_, m, blobs := fuzzSeed(t)
	raw, err := decompressIndex(blobs.index)
	if err != nil {
		t.Fatal(err)
	}
	frames := func(count int, pages uint16) func(*index) {
		return func(ix *index) {
			ix.frames = slices.Repeat([]frame{{size: 1, pages: pages}}, count)
			ix.packs[0].end, ix.packs = count, ix.packs[:1:1]
			ix.packs = append(ix.packs, make([]packEntry, len(m.packs)-1)...)
		}
	}
	for want, change := range map[string]func(*index){
		"number of frames":       frames(maxFrames+1, 1),
		"number of stored pages": frames(maxSlots/maxFramePages+1, maxFramePages),
		"number of extents":      func(ix *index) { ix.files[0] = make([]extent, maxExtents+1) },
		"number of hot extents":  func(ix *index) { ix.hot = slices.Repeat(ix.hot[:1], maxHotExtents+1) },
	} {
		ix, err := decodeIndex(raw, m)
		if err != nil {
			t.Fatal(err)
		}
		change(ix)
		if _, err := decodeIndex(ix.encode(m.Template), m); !errors.Is(err, ErrLimit) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want the %s", err, want)
		}
	}
}

func TestInventoryBombs(t *testing.T) {
	enc, err := zstd.NewWriter(nil)
	if err != nil {
		t.Fatal(err)
	}
	bomb := bytes.Repeat(enc.EncodeAll([]byte("{}"+strings.Repeat(" ", 1<<19)+"\n"), nil), 1<<14)
	if _, err := decodeInventory(bomb); !errors.Is(err, ErrLimit) {
		t.Errorf("8 GiB of lines: %v", err)
	}
	if _, err := decodeInventory(enc.EncodeAll([]byte(`{"file":{"path":"`+"\xff"+`"}}`), nil)); !errors.Is(err, ErrCorrupt) {
		t.Errorf("a line that is not UTF-8: %v", err)
	}
	if err := (&inventoryMeter{lines: maxInventoryEntries}).add(nil); !errors.Is(err, ErrLimit) {
		t.Errorf("one entry too many: %v", err)
	}
}

// countingSource notes the most goroutines that there were at any read.
type countingSource struct {
	frame []byte
	most  chan int
}

func (s countingSource) ReadBlob(context.Context, digest.Digest, int64, int64) (io.ReadCloser, error) {
	s.most <- max(<-s.most, runtime.NumGoroutine())
	return io.NopCloser(bytes.NewReader(s.frame)), nil
}

func TestScatteredHotSetNeedsFewGoroutines(t *testing.T) {
	const runs = 2000
	enc, err := zstd.NewWriter(nil)
	if err != nil {
		t.Fatal(err)
	}
	source := countingSource{enc.EncodeAll(bytes.Repeat([]byte{1}, PageSize), nil), make(chan int, 1)}
	ix := &index{hot: HotSet{{FileMemory, 0, runs}}}
	ix.addPack(false)
	for page := range uint32(runs) {
		slot := ix.addFrame(sha256.Sum256(source.frame), uint32(len(source.frame)), 1)
		ix.addFrame([sha256.Size]byte{}, maxFrameSize, 1) // a gap too large to read across
		ix.files[memoryID] = append(ix.files[memoryID], extent{page, 1, slot})
	}
	template := &Template{
		Manifest: &Manifest{packs: make([]ocispec.Descriptor, 1)}, source: source, ix: ix,
		Config: &Config{Files: map[string]File{FileMemory: {Size: runs * PageSize}}},
	}
	u, err := template.NewUnpacker(t.Context(), t.TempDir(), UnpackOptions{})
	if err != nil {
		t.Fatal(err)
	}
	defer u.Close()
	before := runtime.NumGoroutine()
	source.most <- 0
	if err := u.FetchHot(t.Context()); err != nil || u.Downloaded() != runs*int64(len(source.frame)) {
		t.Fatalf("after %d bytes: %v", u.Downloaded(), err)
	}
	if more := <-source.most - before; more > 2*mostRequests {
		t.Errorf("it took %d goroutines", more)
	}
}
