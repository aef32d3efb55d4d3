package registry_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func blobsReadBackInRanges(t *testing.T, p *place) {
	store, data := p.Open(t, "test"), snapshottest.Noise(1, 0, 100_000)
	desc := putBlob(t, store, data)
	putBlob(t, store, data)
	wantEqual(t, "size", must(store.StatBlob(t.Context(), desc.Digest))(t), desc.Size)
	for _, r := range [][2]int64{{0, -1}, {0, 1}, {5, 0}, {4096, 8192}, {99_999, 1}, {70_000, -1}, {100_000, -1}} {
		want := data[r[0]:]
		if r[1] >= 0 {
			want = want[:r[1]]
		}
		if got := must(readBlob(t, store, desc.Digest, r[0], r[1]))(t); !bytes.Equal(got, want) {
			t.Errorf("range %v gave %d wrong bytes", r, len(got))
		}
	}
	for _, offset := range []int64{99_000, 200_000} {
		_, err := readBlob(t, store, desc.Digest, offset, 2000)
		wantError(t, err, snapshotfmt.ErrCorrupt, "truncated")
	}
	absent := digest.FromString("absent")
	_, err := readBlob(t, store, absent, 0, -1)
	wantError(t, err, registry.ErrNotFound, string(absent), p.Ref("test"))
	_, err = store.StatBlob(t.Context(), absent)
	wantError(t, err, registry.ErrNotFound)
	_, err = store.ReadManifest(t.Context(), "absent")
	wantError(t, err, registry.ErrNotFound, p.Ref("test:absent"))
	_, err = readBlob(t, store, "sha256:../../index.json", 0, -1)
	wantError(t, err, nil, "not a digest")
	_, err = store.ReadManifest(t.Context(), "../other")
	wantError(t, err, nil, "must be")
}

func wrongBlobsAreRefused(t *testing.T, p *place) {
	store := p.Open(t, "test")
	desc, _ := blob([]byte("the right bytes"))
	for _, content := range []string{"the wrong bytes", "the right", ""} {
		_, open := blob([]byte(content))
		wantError(t, store.PutBlob(t.Context(), desc, open), snapshotfmt.ErrCorrupt)
	}
	broken := errors.New("the disk is on fire")
	wantError(t, store.PutBlob(t.Context(), desc, func() (io.ReadCloser, error) { return nil, broken }), broken)
	_, err := store.StatBlob(t.Context(), desc.Digest)
	wantError(t, err, registry.ErrNotFound)
	empty, open := blob(nil)
	wantError(t, store.PutBlob(t.Context(), empty, open), nil, "empty")
}

// The cache of Dockerfile steps lives beside templates.
func ordinaryManifestsAreKept(t *testing.T, p *place) {
	store := p.Open(t, "test")
	image := ocispec.Manifest{MediaType: ocispec.MediaTypeImageManifest, Config: putBlob(t, store, []byte("{}"))}
	image.SchemaVersion, image.Layers = 2, []ocispec.Descriptor{putBlob(t, store, []byte("a layer"))}
	raw := must(json.Marshal(image))(t)
	fatal.If(t, store.PutManifest(t.Context(), "steps", raw))
	must(registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1}))(t)

	for _, name := range []string{"steps", string(digest.FromBytes(raw))} {
		wantEqual(t, name, string(must(store.ReadManifest(t.Context(), name))(t)), string(raw))
	}
	must(store.StatBlob(t.Context(), image.Layers[0].Digest))(t)
	_, err := registry.Variants(t.Context(), store, "steps")
	wantError(t, err, snapshotfmt.ErrNotTemplate)

	b := newBuild(t, snapshottest.Options{})
	wantEqual(t, "what a push makes of an image's tag", b.mustPush(t, store, "steps").TagDigest, b.Digest)
}

func hostsSpendOneRequestEach(t *testing.T, p *place) {
	key, keys := newKey(t)
	a, b := variantFor(t, "6/85", 1), variantFor(t, "6/143", 2)
	for _, v := range []build{a, b} {
		must(v.push(t, p.Direct(t, "test"), "v", registry.PublishOptions{Signer: key}))(t)
	}
	store := p.Open(t, "test")
	wantEqual(t, "requests to open", p.Proxy.Traffic().Requests, 0)
	variants := must(registry.Variants(t.Context(), store, "v"))(t)
	wantEqual(t, "requests for two variants", p.Proxy.Traffic().Requests, 1)
	must(registry.Verify(t.Context(), store, variants[1], keys))(t)
	wantEqual(t, "requests to verify", p.Proxy.Traffic().Requests, 1)
	must(readBlob(t, store, a.blobs(t)[1].Digest, 10, 20))(t)
	traffic := p.Proxy.Traffic()
	traffic.Log = nil
	wantEqual(t, "traffic for a range", traffic, testserver.Traffic{Requests: 1, BytesDown: 20})
}
