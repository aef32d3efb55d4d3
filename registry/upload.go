package registry

import (
	"context"
	"io"
	"sync/atomic"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Upload is a snapshotfmt.Sink for packing straight into a store. No prune takes
// its blobs until Close, so call that after Publish. It is safe for concurrent use.
type Upload struct {
	w        *writer
	uploaded atomic.Int64
}

// NewUpload makes no request. Its lease is renewed for as long as ctx lasts.
func NewUpload(ctx context.Context, dst Store) *Upload {
	w := newWriter(dst)
	w.lease = w.dst.newLease(ctx, backend.PushLease, pushLeaseTTL)
	return &Upload{w: w}
}

// Missing returns the blobs that the store does not hold itself, and protects the others.
func (u *Upload) Missing(ctx context.Context, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	digests := make([]digest.Digest, len(blobs))
	for i, desc := range blobs {
		digests[i] = desc.Digest
	}
	if err := u.w.lease.protect(ctx, digests...); err != nil {
		return nil, err
	}
	return u.w.dst.missing(ctx, blobs)
}

// PutBlob stores a blob, unless it is there.
func (u *Upload) PutBlob(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	missing, err := u.Missing(ctx, []ocispec.Descriptor{desc})
	if err != nil || len(missing) == 0 {
		return err
	}
	if err = u.w.dst.PutBlob(ctx, desc, open); err == nil {
		u.uploaded.Add(desc.Size)
	}
	return err
}

// Uploaded is the number of bytes that PutBlob has sent.
func (u *Upload) Uploaded() int64 { return u.uploaded.Load() }

// Close ends the protection, even after ctx has ended.
func (u *Upload) Close(ctx context.Context) { u.w.lease.release(ctx) }
