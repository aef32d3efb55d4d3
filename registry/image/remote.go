package image

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/registry"
)

const parallelTransfers = 4

// namesHost is Docker's rule for telling HOST/REPO from a name on Docker Hub.
func namesHost(reference string) bool {
	first, _, more := strings.Cut(reference, "/")
	return more && (strings.ContainsAny(first, ".:") || first == "localhost")
}

func parseReference(reference string) (registry.Ref, error) {
	if scheme, _, ok := strings.Cut(strings.ToLower(reference), "://"); ok && scheme != "http" && scheme != "https" {
		return registry.Ref{}, fmt.Errorf("%s:// names no container image: write %s", scheme, forms)
	}
	if !namesHost(reference) {
		reference = "docker.io/" + reference
	}
	return registry.ParseRef(reference)
}

// remote is a source in a registry.
type remote struct {
	ctx   context.Context
	store registry.Store
	cache blobCache
	root  Layer // the manifest or index that the reference names, if it had to be fetched
}

func openRemote(ctx context.Context, ref registry.Ref, opts Options) (*Image, error) {
	store, err := registry.Open(ctx, ref, opts.Registry)
	if err != nil {
		return nil, err
	}
	r := &remote{ctx: ctx, store: store, cache: blobCache(opts.CacheDir)}
	root, cached := r.cache.stat(ref.Digest)
	if !cached {
		data, err := store.ReadManifest(ctx, ref.TagOrDigest())
		if err != nil {
			return nil, err
		}
		r.root = memoryBlob("", data)
		root = r.root.descriptor()
	}
	return pick(r, []ocispec.Descriptor{root}, opts)
}

func (r *remote) manifest(desc ocispec.Descriptor) Layer {
	if desc.Digest == r.root.Digest {
		return r.cache.through(r.root)
	}
	return r.cache.through(describedBlob(desc, func() (io.ReadCloser, error) {
		data, err := r.store.ReadManifest(r.ctx, desc.Digest.String())
		return io.NopCloser(bytes.NewReader(data)), err
	}))
}

func (r *remote) config(desc ocispec.Descriptor) Layer { return r.cache.through(r.blob(r.ctx, desc)) }

func (r *remote) blob(ctx context.Context, desc ocispec.Descriptor) Layer {
	return describedBlob(desc, func() (io.ReadCloser, error) { return r.store.ReadBlob(ctx, desc.Digest, 0, -1) })
}

// layers downloads them all, several at once, when the first that is not in the
// cache is opened.
func (r *remote) layers(descs []ocispec.Descriptor) []Layer {
	var fetching sync.Mutex
	layers := make([]Layer, len(descs))
	for i, desc := range descs {
		if layers[i] = r.config(desc); r.cache == "" {
			continue
		}
		open := layers[i].open
		layers[i].open = func() (io.ReadCloser, error) {
			fetching.Lock()
			defer fetching.Unlock()
			if _, cached := r.cache.stat(desc.Digest); !cached {
				r.cache.collect(descs)
				err := transferAll(r.ctx, descs, func(ctx context.Context, i int) error { return r.cache.fetch(r.blob(ctx, descs[i])) })
				if err != nil {
					return nil, err
				}
			}
			return open()
		}
	}
	return layers
}

// transferAll calls transfer for each blob once, even if it is listed twice.
func transferAll(ctx context.Context, blobs []ocispec.Descriptor, transfer func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelTransfers)
	seen := map[digest.Digest]bool{}
	for i, blob := range blobs {
		if !seen[blob.Digest] {
			seen[blob.Digest] = true
			group.Go(func() error { return transfer(ctx, i) })
		}
	}
	return group.Wait()
}

func push(ctx context.Context, ref registry.Ref, blobs []Layer, manifest Layer, via registry.Options) error {
	via.WillPush = true
	store, err := registry.Open(ctx, ref, via)
	if err != nil {
		return err
	}
	descs := make([]ocispec.Descriptor, len(blobs))
	for i, blob := range blobs {
		descs[i] = blob.descriptor()
	}
	err = transferAll(ctx, descs, func(ctx context.Context, i int) error {
		if size, err := store.StatBlob(ctx, descs[i].Digest); err == nil && size == descs[i].Size {
			return nil
		}
		return store.PutBlob(ctx, descs[i], blobs[i].Open)
	})
	var data bytes.Buffer
	if err == nil {
		err = manifest.copyTo(&data)
	}
	if err != nil {
		return err
	}
	return store.PutManifest(ctx, ref.Tag, data.Bytes())
}
