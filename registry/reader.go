package registry

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// blobReader reads a range, and asks for the rest of it when a transfer breaks.
type blobReader struct {
	ctx     context.Context
	repo    *repository
	mirrors []*mirror // those not yet tried
	digest  digest.Digest
	offset  int64
	left    int64 // -1: to the end

	body     io.ReadCloser
	mirror   *mirror // that body comes from, if any
	failures int     // of the origin, since the last byte arrived
	err      error
}

func (b *blobReader) connect() (err error) {
	for len(b.mirrors) > 0 {
		b.mirror, b.mirrors = b.mirrors[0], b.mirrors[1:]
		if b.mirror.resting() {
			continue
		}
		if b.body, err = b.mirror.backend.OpenBlob(b.ctx, b.digest, b.offset, b.left); err == nil {
			return nil
		}
		b.mirror.failed(b.ctx, err)
	}
	b.mirror = nil
	for {
		if b.body, err = b.repo.backend.OpenBlob(b.ctx, b.digest, b.offset, b.left); err == nil {
			return nil
		}
		if err := b.recover(err); err != nil {
			return err
		}
	}
}

// recover returns nil if, after fault, it is worth connecting again.
func (b *blobReader) recover(fault error) error {
	if b.mirror != nil {
		b.mirror.failed(b.ctx, fault)
		return nil
	}
	b.failures++
	step := fmt.Sprintf("reading blob %s in %s", b.digest, b.repo.ref.Repository())
	return b.repo.backOff(b.ctx, step, b.failures, fault)
}

func (b *blobReader) Read(p []byte) (n int, err error) {
	for n == 0 && len(p) > 0 && b.err == nil {
		n, b.err = b.read(p)
	}
	if n > 0 {
		return n, nil
	}
	return 0, b.err
}

func (b *blobReader) read(p []byte) (int, error) {
	if b.body == nil {
		if err := b.connect(); err != nil {
			return 0, err
		}
	}
	if b.left >= 0 {
		p = p[:min(int64(len(p)), b.left)]
	}
	n, err := b.body.Read(p)
	if n > 0 {
		b.offset, b.failures = b.offset+int64(n), 0
		if b.left > 0 {
			b.left -= int64(n)
		}
	}
	switch {
	case b.left == 0:
		return n, io.EOF
	case err == nil:
		return n, nil
	case errors.Is(err, io.EOF) && !errors.Is(err, ErrTemporary):
		if b.left < 0 {
			return n, io.EOF
		}
		err = fmt.Errorf("%w: the blob is truncated at byte %d", snapshotfmt.ErrCorrupt, b.offset)
	}
	b.body.Close()
	b.body = nil
	return n, b.recover(err)
}

func (b *blobReader) Close() error {
	if b.body != nil {
		b.body.Close()
	}
	b.body, b.err = nil, fs.ErrClosed
	return nil
}

// sourceError is a failure of what we read from, met while writing elsewhere.
type sourceError struct{ err error }

func (e *sourceError) Error() string { return e.err.Error() }
func (e *sourceError) Unwrap() error { return e.err }

// verifier holds back the last bytes of a blob that does not match its
// descriptor, so that no store ever receives the whole of a wrong one.
type verifier struct {
	io.ReadCloser
	ctx  context.Context
	want digest.Digest
	left int64
	hash hash.Hash
	err  error
}

func newVerifier(ctx context.Context, source io.ReadCloser, desc ocispec.Descriptor) *verifier {
	return &verifier{ReadCloser: source, ctx: ctx, want: desc.Digest, left: desc.Size, hash: sha256.New()}
}

func (v *verifier) Read(p []byte) (int, error) {
	if v.err != nil {
		return 0, v.err
	}
	n, err := v.ReadCloser.Read(p[:min(int64(len(p)), v.left)])
	v.hash.Write(p[:n])
	v.left -= int64(n)
	switch {
	case v.left == 0 && digest.NewDigest(digest.SHA256, v.hash) == v.want:
		v.err = io.EOF
		return n, nil
	case v.left == 0 || errors.Is(err, io.EOF) && !errors.Is(err, ErrTemporary):
		err = fmt.Errorf("%w: blob %s does not match its digest and size", snapshotfmt.ErrCorrupt, v.want)
	case err == nil:
		if err = context.Cause(v.ctx); err == nil {
			return n, nil
		}
	}
	v.err = &sourceError{err}
	return 0, v.err
}
