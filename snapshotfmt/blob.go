package snapshotfmt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Source reads blobs. It need not verify them, and is used concurrently.
type Source interface {
	// ReadBlob returns length bytes from offset, or all the rest if length is -1.
	ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error)
}

// Sink stores blobs. It is used concurrently.
type Sink interface {
	// PutBlob is idempotent, and a partial blob is never visible. It may call
	// open again to retry, but must not read after it has returned.
	PutBlob(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error
}

func describe(mediaType string, data []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
}

func putBlob(ctx context.Context, sink Sink, mediaType string, data []byte) (ocispec.Descriptor, error) {
	desc := describe(mediaType, data)
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
	if err := sink.PutBlob(ctx, desc, open); err != nil {
		return desc, fmt.Errorf("storing blob %s: %w", desc.Digest, err)
	}
	return desc, nil
}

// readBlob returns a whole blob, verified. ParseManifest has bounded its size.
func readBlob(ctx context.Context, source Source, what string, desc ocispec.Descriptor) ([]byte, error) {
	data := make([]byte, desc.Size)
	body, err := source.ReadBlob(ctx, desc.Digest, 0, -1)
	if err == nil {
		defer body.Close()
		err = readFull(body, data)
	}
	if err == nil && digest.FromBytes(data) != desc.Digest {
		err = corruptf("its bytes do not match its digest")
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s %s: %w", what, desc.Digest, err)
	}
	return data, nil
}

// readFull fills buf. Unlike io.ReadFull it tells a blob that ends early, which
// is corrupt, from a connection that does, whose error it passes on.
func readFull(r io.Reader, buf []byte) error {
	for len(buf) > 0 {
		n, err := r.Read(buf)
		buf = buf[n:]
		switch {
		case err == nil || len(buf) == 0:
		case errors.Is(err, io.EOF):
			return corruptf("it is truncated")
		default:
			return err
		}
	}
	return nil
}
