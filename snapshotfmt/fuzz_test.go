package snapshotfmt

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"os"
	"reflect"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// sameBlob answers every read from the same bytes.
type sameBlob []byte

func (b sameBlob) ReadBlob(_ context.Context, _ digest.Digest, offset, _ int64) (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(b[min(offset, int64(len(b))):])), nil
}

// smallBlobs keeps the last blob of each type but packs and their hashes.
type smallBlobs struct{ index, inventory []byte }

func (s *smallBlobs) PutBlob(_ context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	body, err := open()
	if err != nil {
		return err
	}
	switch desc.MediaType {
	case MediaTypeIndex:
		s.index, err = io.ReadAll(body)
	case MediaTypeInventory:
		s.inventory, err = io.ReadAll(body)
	}
	return err
}

func fuzzSeed(f testing.TB) (raw []byte, m *Manifest, blobs *smallBlobs) {
	bundle, blobs := BundleIn(f.TempDir(), &Config{Name: "fuzz"}), new(smallBlobs)
	for _, name := range FileNames() {
		if err := os.WriteFile(bundle.Path(name), bytes.Repeat([]byte(name), 2000), 0o600); err != nil {
			f.Fatal(err)
		}
	}
	inventory := &Inventory{Files: []InventoryFile{{Path: "/a"}}, Packages: []Package{{Name: "b"}}}
	packed, err := Pack(f.Context(), bundle, blobs, PackOptions{Hot: HotSet{{FileMemory, 1, 2}}, Inventory: inventory})
	if err == nil {
		m, err = ParseManifest(packed.Manifest)
	}
	if err != nil {
		f.Fatal(err)
	}
	return packed.Manifest, m, blobs
}

func FuzzManifest(f *testing.F) {
	raw, _, _ := fuzzSeed(f)
	f.Add(raw)
	f.Fuzz(func(t *testing.T, raw []byte) {
		m, err := ParseManifest(raw)
		if err != nil {
			return
		}
		for _, blob := range m.Blobs() {
			if err := blob.Digest.Validate(); err != nil || blob.Size <= 0 {
				t.Errorf("accepted %+v", blob)
			}
		}
	})
}

func FuzzConfig(f *testing.F) {
	_, m, _ := fuzzSeed(f)
	f.Add(m.Config.Data)
	f.Fuzz(func(t *testing.T, raw []byte) {
		config, err := ParseConfig(raw)
		if err != nil {
			return
		}
		for _, name := range FileNames() {
			if len(rawDigest(config.Files[name])) != sha256.Size {
				t.Errorf("accepted %+v", config.Files[name])
			}
		}
	})
}

// Whatever index is accepted must be safe for all that reads one.
func FuzzIndex(f *testing.F) {
	_, m, blobs := fuzzSeed(f)
	seed, err := decompressIndex(blobs.index)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		ix, err := decodeIndex(data, m)
		if err != nil {
			return
		}
		if _, err := decodeIndex(ix.encode(m.Template), m); err != nil {
			t.Errorf("it does not survive encoding: %v", err)
		}
		template := &Template{Manifest: m, Config: m.Template, ix: ix}
		_, statsErr := template.Stats(t.Context())
		_, mapErr := template.MemoryMap(t.Context())
		if statsErr != nil || mapErr != nil {
			t.Error(statsErr, mapErr)
		}
		l := newLayout(ix, [fileCount]bool{})
		for file := range fileCount {
			l.addLocal(1, ix, file)
		}
		ix.runs(fillShape, l.remote)
	})
}

// The index vouches for the frame here, as it would in a hostile template.
func FuzzPack(f *testing.F) {
	enc, err := zstd.NewWriter(nil)
	if err != nil {
		f.Fatal(err)
	}
	for _, pages := range []int{1, 2, 3, 1000} {
		f.Add(enc.EncodeAll(bytes.Repeat([]byte("page"), pages*PageSize/4), nil))
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, pack []byte) {
		ix := &index{files: [fileCount][]extent{memoryID: {{0, 2, 0}}}}
		ix.addPack(false)
		ix.addFrame(sha256.Sum256(pack), uint32(len(pack)), 2)
		template := &Template{
			Manifest: &Manifest{packs: make([]ocispec.Descriptor, 1)},
			Config:   &Config{Files: map[string]File{FileMemory: {Size: 2 * PageSize}}},
			source:   sameBlob(pack), ix: ix,
		}
		bundle, err := template.Unpack(t.Context(), dir, UnpackOptions{})
		if err != nil {
			return
		}
		got, _ := os.ReadFile(bundle.Memory)
		if want, err := decompressIndex(pack); err != nil || !bytes.Equal(got, want) {
			t.Errorf("unpacked %d bytes from a frame of %d (%v)", len(got), len(want), err)
		}
	})
}

func FuzzInventory(f *testing.F) {
	_, _, blobs := fuzzSeed(f)
	seed, err := decompressIndex(blobs.inventory)
	enc, encErr := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	if err != nil || encErr != nil {
		f.Fatal(err, encErr)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, lines []byte) {
		inv, err := decodeInventory(enc.EncodeAll(lines, nil))
		if err != nil {
			return
		}
		var stored smallBlobs
		if _, err := inv.store(t.Context(), &stored); err != nil {
			t.Fatal(err)
		}
		if again, err := decodeInventory(stored.inventory); err != nil || !reflect.DeepEqual(again, inv) {
			t.Errorf("%+v came back as %+v, %v", inv, again, err)
		}
	})
}
