package registry

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/ocistore"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// repository is the one Store. It adds checks, retries and mirrors to a backend.
type repository struct {
	ref     Ref
	opts    Options
	log     *slog.Logger
	backend backend.Backend
	mirrors []*mirror
	lenders *lenders
}

var (
	_ snapshotfmt.Source = Store(nil)
	_ snapshotfmt.Sink   = Store(nil)
)

func (r *repository) Ref() Ref                { return r.ref }
func (r *repository) repository() *repository { return r }
func (r *repository) Origin() Store           { return r.origin() }

func (r *repository) origin() *repository {
	origin := *r
	origin.mirrors, origin.opts.Mirrors, origin.lenders = nil, nil, new(lenders)
	return &origin
}

// oci returns the backend of a registry, else nil.
func (r *repository) oci() *ocistore.Store {
	api, _ := r.backend.(*ocistore.Store)
	return api
}

func (r *repository) swapsAtomically() bool {
	swapper, ok := r.backend.(backend.Swapper)
	return ok && swapper.SwapsAtomically()
}

func (r *repository) ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	if err := backend.CheckDigest(d); err != nil {
		return nil, err
	}
	switch {
	case offset < 0 || length < -1:
		return nil, fmt.Errorf("reading blob %s: no range has offset %d and length %d", d, offset, length)
	case length == 0:
		return bytesReader(nil), nil
	}
	holder := r.holder(ctx, d)
	reader := &blobReader{ctx: ctx, repo: holder, mirrors: holder.mirrors, digest: d, offset: offset, left: length}
	if err := reader.connect(); err != nil {
		return nil, r.explainLender(holder, err)
	}
	return reader, nil
}

func (r *repository) StatBlob(ctx context.Context, d digest.Digest) (int64, error) {
	if err := backend.CheckDigest(d); err != nil {
		return 0, err
	}
	holder := r.holder(ctx, d)
	size, err := holder.stat(ctx, d)
	return size, r.explainLender(holder, err)
}

// stat is StatBlob for what r holds itself.
func (r *repository) stat(ctx context.Context, d digest.Digest) (int64, error) {
	return ask(ctx, r, "looking for blob "+string(d), func(ctx context.Context) (int64, error) { return r.backend.StatBlob(ctx, d) })
}

// has reports whether the blob is there, at its full size.
func (r *repository) has(ctx context.Context, desc ocispec.Descriptor) (bool, error) {
	size, err := r.stat(ctx, desc.Digest)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil && size == desc.Size, err
}

func (r *repository) PutBlob(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	if err := backend.CheckDigest(desc.Digest); err != nil {
		return err
	}
	if desc.Size <= 0 {
		return fmt.Errorf("blob %s is empty, and some registries refuse an empty blob", desc.Digest)
	}
	return r.retry(ctx, "writing blob "+string(desc.Digest), func() error {
		return r.backend.PutBlob(ctx, desc, func() (io.ReadCloser, error) {
			source, err := open()
			if err != nil {
				return nil, &sourceError{err}
			}
			return newVerifier(ctx, source, desc), nil
		})
	})
}

func (r *repository) putBytes(ctx context.Context, data []byte) error {
	desc := ocispec.Descriptor{Digest: digest.FromBytes(data), Size: int64(len(data))}
	return r.PutBlob(ctx, desc, func() (io.ReadCloser, error) { return bytesReader(data), nil })
}

func bytesReader(data []byte) io.ReadCloser { return io.NopCloser(bytes.NewReader(data)) }

// readBytes returns a small blob, verified.
func (r *repository) readBytes(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	if data, ok := embedded(desc); ok {
		return data, nil
	}
	if desc.Size <= 0 || desc.Size > snapshotfmt.MaxManifestSize {
		return nil, fmt.Errorf("%w: blob %s has size %d", snapshotfmt.ErrCorrupt, desc.Digest, desc.Size)
	}
	var data []byte
	err := r.rereading(func(from *repository) error {
		body, err := from.ReadBlob(ctx, desc.Digest, 0, -1)
		if err != nil {
			return err
		}
		defer body.Close()
		data, err = io.ReadAll(newVerifier(ctx, body, desc))
		return err
	})
	return data, err
}

// embedded returns the content that a descriptor carries, if it is right.
func embedded(desc ocispec.Descriptor) ([]byte, bool) {
	return desc.Data, len(desc.Data) > 0 && digest.FromBytes(desc.Data) == desc.Digest
}

// rereading calls read again, with no mirrors, when it gets wrong bytes: they
// may have been spoiled on the way.
func (r *repository) rereading(read func(from *repository) error) error {
	err := read(r)
	for i := 0; i < 2 && errors.Is(err, snapshotfmt.ErrCorrupt); i++ {
		r.log.Warn(fmt.Sprintf("%v; reading it again", err))
		err = read(r.origin())
	}
	return err
}

func (r *repository) ReadManifest(ctx context.Context, tagOrDigest string) ([]byte, error) {
	m, err := r.manifest(ctx, tagOrDigest)
	return m.Data, err
}

func (r *repository) manifest(ctx context.Context, tagOrDigest string) (backend.Manifest, error) {
	d, isDigest := backend.AsDigest(tagOrDigest)
	err := CheckTag(tagOrDigest)
	if isDigest {
		err = backend.CheckDigest(d)
	}
	switch {
	case err != nil:
		return backend.Manifest{}, err
	case len(r.mirrors) == 0:
		return r.recalledManifest(ctx, tagOrDigest)
	case isDigest:
		return r.mirroredManifest(ctx, d)
	}
	return r.mirroredTag(ctx, tagOrDigest)
}

func (r *repository) originManifest(ctx context.Context, tagOrDigest string) (m backend.Manifest, err error) {
	err = r.rereading(func(*repository) error {
		return r.retryAs(ctx, "reading "+r.ref.at(tagOrDigest).String(), func() error {
			m, err = r.backend.ReadManifest(ctx, tagOrDigest)
			return err
		})
	})
	return m, err
}

// current is what tag names at the origin, or the zero Manifest.
func (r *repository) current(ctx context.Context, tag string) (backend.Manifest, error) {
	m, err := r.originManifest(ctx, tag)
	if errors.Is(err, ErrNotFound) {
		return backend.Manifest{}, nil
	}
	return m, err
}

func (r *repository) PutManifest(ctx context.Context, tag string, manifest []byte) error {
	m, err := backend.NewManifest(manifest)
	if err == nil && tag != "" {
		err = checkMovable(tag)
	}
	if err == nil {
		err = r.putManifest(ctx, m)
	}
	if err != nil || tag == "" {
		return err
	}
	return r.setTag(ctx, tag, m, backend.Expect{})
}

func (r *repository) putManifest(ctx context.Context, m backend.Manifest) error {
	return r.retry(ctx, "writing manifest "+string(m.Digest), func() error { return r.backend.PutManifest(ctx, m) })
}

func (r *repository) setTag(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) error {
	return r.retry(ctx, "writing tag "+tag, func() error { return r.backend.SetTag(ctx, tag, m, expect) })
}

// tags lists the repository's tags in order.
func (r *repository) tags(ctx context.Context) ([]string, error) {
	tags, err := ask(ctx, r, "listing tags", r.backend.Tags)
	tags = slices.DeleteFunc(tags, func(tag string) bool { return CheckTag(tag) != nil })
	slices.Sort(tags)
	return slices.Compact(tags), err
}
