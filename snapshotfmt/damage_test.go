package snapshotfmt_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestDamagedBlobsAreNamedErrors(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 128})
	for _, layer := range tpl.Open(t).Manifest.Layers {
		good := tpl.Store.Get(layer.Digest)
		flipped := bytes.Clone(good)
		flipped[len(flipped)/2] ^= 0x10
		for name, c := range map[string]struct {
			blob []byte
			want error
		}{
			"flipped bit": {flipped, snapshotfmt.ErrCorrupt},
			"truncated":   {good[:len(good)-1], snapshotfmt.ErrCorrupt},
			"missing":     {nil, fs.ErrNotExist},
		} {
			tpl.Store.Set(layer.Digest, c.blob)
			dir := t.TempDir()
			_, err := tpl.Open(t).Unpack(t.Context(), dir, snapshotfmt.UnpackOptions{})
			if layer.MediaType == snapshotfmt.MediaTypeHashes {
				fatal.Check(err) // hosts do not read them
				_, err = tpl.Open(t).LoadBase(t.Context())
			}
			if !errors.Is(err, c.want) || !strings.Contains(err.Error(), string(layer.Digest)) {
				t.Errorf("%s, %s: got %v", layer.MediaType, name, err)
			}
			requireNoWrongPage(t, snapshotfmt.BundleIn(dir, nil), tpl.Bundle)
		}
		tpl.Store.Set(layer.Digest, good)
	}
}

// requireNoWrongPage allows only pages that are right or were never written.
func requireNoWrongPage(t *testing.T, got, want *snapshotfmt.Bundle) {
	t.Helper()
	for _, name := range snapshotfmt.FileNames() {
		data, _ := os.ReadFile(got.Path(name))
		rest := fatal.Must(os.ReadFile(want.Path(name)))
		for page := range slices.Chunk(data, pageSize) {
			if !bytes.HasPrefix(rest, page) && !bytes.Equal(page, make([]byte, len(page))) {
				t.Fatalf("%s holds an unverified page", name)
			}
			rest = rest[len(page):]
		}
	}
}

func editManifest(raw []byte, edit func(*ocispec.Manifest)) []byte {
	var m ocispec.Manifest
	fatal.Check(json.Unmarshal(raw, &m))
	edit(&m)
	return fatal.Must(json.Marshal(m))
}

func editConfig(m *ocispec.Manifest, edit func(*snapshotfmt.Config)) {
	config := fatal.Must(snapshotfmt.ParseConfig(m.Config.Data))
	edit(config)
	data := fatal.Must(json.Marshal(config))
	m.Config.Data, m.Config.Size, m.Config.Digest = data, int64(len(data)), digest.FromBytes(data)
}

func TestMemoryWithAnotherBuildsDiskIsRefused(t *testing.T) {
	a := snapshottest.New(t, snapshottest.Options{Pages: 16})
	b := snapshottest.New(t, snapshottest.Options{Pages: 16, Seed: 1, Base: a})
	mixed := *a.Bundle
	mixed.Config, mixed.Scratch = a.Open(t).Config, b.Bundle.Scratch
	theirs := b.Open(t).Config.Files[snapshotfmt.FileScratch]

	_, packErr := snapshotfmt.Pack(t.Context(), &mixed, a.Store, snapshotfmt.PackOptions{})
	spliced := editManifest(a.Manifest, func(m *ocispec.Manifest) {
		editConfig(m, func(c *snapshotfmt.Config) { c.Files[snapshotfmt.FileScratch] = theirs })
	})
	_, openErr := fatal.Must(snapshotfmt.Open(t.Context(), a.Store, spliced)).Stats(t.Context())
	for _, err := range []error{mixed.Verify(t.Context()), packErr, openErr} {
		if !errors.Is(err, snapshotfmt.ErrCorrupt) || !strings.Contains(err.Error(), string(theirs.Digest)) {
			t.Errorf("got %v, want a refusal that gives the digest", err)
		}
	}
}

func TestBadManifests(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 4})
	memory := func(edit func(*snapshotfmt.File)) func(*ocispec.Manifest) {
		return func(m *ocispec.Manifest) {
			editConfig(m, func(c *snapshotfmt.Config) {
				f := c.Files[snapshotfmt.FileMemory]
				edit(&f)
				c.Files[snapshotfmt.FileMemory] = f
			})
		}
	}
	for name, c := range map[string]struct {
		edit func(*ocispec.Manifest)
		want error
	}{
		"an image":           {func(m *ocispec.Manifest) { m.Config.MediaType = ocispec.MediaTypeImageConfig }, snapshotfmt.ErrNotTemplate},
		"a later media type": {func(m *ocispec.Manifest) { m.Config.MediaType = "application/vnd.sbxkit.config.v2+json" }, snapshotfmt.ErrVersion},
		"a later format":     {func(m *ocispec.Manifest) { editConfig(m, func(c *snapshotfmt.Config) { c.FormatVersion++ }) }, snapshotfmt.ErrVersion},
		"an altered config":  {func(m *ocispec.Manifest) { m.Config.Data[20]++ }, snapshotfmt.ErrCorrupt},
		"no index":           {func(m *ocispec.Manifest) { m.Layers = m.Layers[1:] }, snapshotfmt.ErrCorrupt},
		"a path as a digest": {func(m *ocispec.Manifest) {
			m.Layers[1].Digest = digest.Digest("sha256:" + strings.Repeat("a/..", 15) + "/aaa")
		}, snapshotfmt.ErrCorrupt},
		"too many layers": {func(m *ocispec.Manifest) { m.Layers = slices.Repeat(m.Layers, 100) }, snapshotfmt.ErrLimit},
		"a huge index":    {func(m *ocispec.Manifest) { m.Layers[0].Size = 1 << 40 }, snapshotfmt.ErrLimit},
		"a huge guest":    {memory(func(f *snapshotfmt.File) { f.Size = 1 << 50 }), snapshotfmt.ErrLimit},
		"too much data":   {memory(func(f *snapshotfmt.File) { f.Size, f.Data = 1<<39, 1<<39 }), snapshotfmt.ErrLimit},
		"an optional layer": {func(m *ocispec.Manifest) {
			m.Layers = append(m.Layers, ocispec.Descriptor{MediaType: "application/x-later", Digest: m.Config.Digest, Size: 1})
		}, nil},
	} {
		if _, err := snapshotfmt.ParseManifest(editManifest(tpl.Manifest, c.edit)); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestIndexBombIsRefusedFromItsHeader(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 4})
	var bomb bytes.Buffer
	enc := fatal.Must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1)))
	enc.ResetContentSize(&bomb, 8<<30)
	fatal.Must(enc.Write(make([]byte, 1<<20)))
	fatal.Check(enc.Flush())
	d := digest.FromBytes(bomb.Bytes())
	tpl.Store.Set(d, bomb.Bytes())
	raw := editManifest(tpl.Manifest, func(m *ocispec.Manifest) { m.Layers[0].Digest, m.Layers[0].Size = d, int64(bomb.Len()) })
	if _, err := fatal.Must(snapshotfmt.Open(t.Context(), tpl.Store, raw)).Stats(t.Context()); !errors.Is(err, snapshotfmt.ErrLimit) {
		t.Errorf("got %v", err)
	}
}

type sinkFunc func() error

func (f sinkFunc) PutBlob(context.Context, ocispec.Descriptor, func() (io.ReadCloser, error)) error {
	return f()
}

func TestPackRefusals(t *testing.T) {
	full := errors.New("the store is full")
	for want, change := range map[string]func(*snapshotfmt.Bundle, *snapshotfmt.PackOptions, *sinkFunc){
		full.Error(): func(_ *snapshotfmt.Bundle, _ *snapshotfmt.PackOptions, sink *sinkFunc) {
			*sink = func() error { return full }
		},
		"changed while": func(b *snapshotfmt.Bundle, _ *snapshotfmt.PackOptions, sink *sinkFunc) {
			*sink = func() error { return os.Chtimes(b.Memory, time.Time{}, time.Unix(1, 0)) }
		},
		"does not have": func(_ *snapshotfmt.Bundle, o *snapshotfmt.PackOptions, _ *sinkFunc) {
			o.Hot = snapshotfmt.HotSet{{File: snapshotfmt.FileMemory, Page: 250, Count: 7}}
		},
		"the size of guest memory": func(b *snapshotfmt.Bundle, _ *snapshotfmt.PackOptions, _ *sinkFunc) {
			fatal.Check(os.Truncate(b.Memory, 1<<40+1))
		},
		"the config's size": func(b *snapshotfmt.Bundle, _ *snapshotfmt.PackOptions, _ *sinkFunc) {
			b.Config.Provenance.Recipe = strings.Repeat("#", 1<<20)
		},
		"reading vmstate": func(b *snapshotfmt.Bundle, _ *snapshotfmt.PackOptions, _ *sinkFunc) {
			fatal.Check(os.Remove(b.VMState))
		},
	} {
		bundle, opts, sink := snapshottest.NewBundle(t, snapshottest.Options{}), snapshotfmt.PackOptions{}, sinkFunc(func() error { return nil })
		change(bundle, &opts, &sink)
		if _, err := snapshotfmt.Pack(t.Context(), bundle, sink, opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
