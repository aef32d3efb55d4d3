package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/version"
)

const parallelTransfers = 4

func remoteOptions() []remote.Option {
	return []remote.Option{remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithUserAgent("sbxkit/" + version.String())}
}

// repository is a source in a registry.
type repository struct {
	ctx    context.Context
	name   name.Repository
	puller *remote.Puller
	cache  blobCache
}

func openRemote(ctx context.Context, reference string, opts Options) (*Image, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, fmt.Errorf("write [HOST/]REPO[:TAG] in lower case, oci:DIR, oci-archive:FILE or docker-archive:FILE: %w", err)
	}
	puller, err := remote.NewPuller(remoteOptions()...)
	if err != nil {
		return nil, err
	}
	repo := &repository{ctx: ctx, name: ref.Context(), puller: puller, cache: blobCache(opts.CacheDir)}
	root, err := repo.resolve(ref)
	if err != nil {
		return nil, explain(err, ref.Context())
	}
	return pick(repo, []ocispec.Descriptor{root}, opts.Arch)
}

func (r *repository) resolve(ref name.Reference) (ocispec.Descriptor, error) {
	if pinned, ok := ref.(name.Digest); ok {
		if desc, ok := r.cache.stat(digest.Digest(pinned.DigestStr())); ok {
			return desc, nil
		}
	}
	// A HEAD does not count against Docker Hub's limit on pulls.
	found, err := r.puller.Head(r.ctx, ref)
	if err == nil {
		return ocispec.Descriptor{Digest: digest.Digest(found.Digest.String()), Size: found.Size}, nil
	}
	if isTemporary(err) {
		return ocispec.Descriptor{}, err
	}
	// Not every registry answers one, and a refusal of it has no body to say why.
	whole, err := r.puller.Get(r.ctx, ref)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	return ocispec.Descriptor{Digest: digest.Digest(whole.Digest.String()), Size: whole.Size}, nil
}

func (r *repository) manifest(desc ocispec.Descriptor) Layer {
	return r.cache.through(r.ctx, describedBlob(desc, func() (io.ReadCloser, error) {
		found, err := r.puller.Get(r.ctx, r.name.Digest(desc.Digest.String()))
		if err != nil {
			return nil, explain(err, r.name)
		}
		return io.NopCloser(bytes.NewReader(found.Manifest)), nil
	}))
}

func (r *repository) config(desc ocispec.Descriptor) Layer {
	return r.cache.through(r.ctx, r.blob(r.ctx, desc))
}

func (r *repository) blob(ctx context.Context, desc ocispec.Descriptor) Layer {
	return describedBlob(desc, func() (io.ReadCloser, error) {
		blob, err := r.puller.Layer(ctx, r.name.Digest(desc.Digest.String()))
		if err != nil {
			return nil, explain(err, r.name)
		}
		body, err := blob.Compressed()
		return body, explain(err, r.name)
	})
}

// layers downloads them all, several at once, when the first that is not in the
// cache is opened.
func (r *repository) layers(descs []ocispec.Descriptor) []Layer {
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
				if err := r.fetchAll(descs); err != nil {
					return nil, err
				}
			}
			return open()
		}
	}
	return layers
}

func (r *repository) fetchAll(descs []ocispec.Descriptor) error {
	r.cache.collect()
	group, ctx := errgroup.WithContext(r.ctx)
	group.SetLimit(parallelTransfers)
	seen := map[digest.Digest]bool{}
	for _, desc := range descs {
		if !seen[desc.Digest] {
			seen[desc.Digest] = true
			group.Go(func() error { return r.cache.fetch(ctx, r.blob(ctx, desc)) })
		}
	}
	return group.Wait()
}

// explain adds the remedy to a registry's refusal.
func explain(err error, repo name.Repository) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		switch refusal.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return fmt.Errorf("%w (check the name, and run `docker login %s` if it is private)", err, repo.RegistryStr())
		case http.StatusNotFound:
			return fmt.Errorf("not in the registry: %w", err)
		}
	}
	return err
}

func isTemporary(err error) bool {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return refusal.StatusCode == http.StatusTooManyRequests || refusal.StatusCode >= http.StatusInternalServerError
	}
	_, local := errors.AsType[*os.PathError](err)
	return !local && !errors.Is(err, context.Canceled)
}
