// Package backend is the contract between package registry and the places
// that hold templates. A backend makes one attempt at each call and says, by
// ErrTemporary, whether another may help.
package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// Package registry exports and documents these errors.
var (
	ErrNotFound  = errkind.ErrNotFound
	ErrTemporary = errkind.ErrTemporary
	ErrConflict  = errors.New("conflict")
	ErrDenied    = errkind.ErrDenied
)

// Opener yields a blob's content from its start, each time it is called.
type Opener = func() (io.ReadCloser, error)

// Backend is one repository. Every call is safe to repeat and to make
// concurrently, and a partial write is never visible.
type Backend interface {
	// OpenBlob reads from offset, to the end when length is negative. The
	// reader may yield more than length.
	OpenBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error)
	StatBlob(ctx context.Context, d digest.Digest) (size int64, err error)
	// PutBlob passes on the errors of open and its reader unchanged.
	PutBlob(ctx context.Context, desc ocispec.Descriptor, open Opener) error
	// LinkBlob takes a blob from another repository without reading it, and
	// reports whether it could.
	LinkBlob(ctx context.Context, desc ocispec.Descriptor, from Backend) bool

	ReadManifest(ctx context.Context, tagOrDigest string) (Manifest, error)
	PutManifest(ctx context.Context, m Manifest) error

	Tags(ctx context.Context) ([]string, error)
	// SetTag points tag at a manifest that is already stored.
	SetTag(ctx context.Context, tag string, m Manifest, expect Expect) error
	// DeleteTag succeeds if the tag does not exist.
	DeleteTag(ctx context.Context, tag string) error

	// Siblings lists the names of the repositories that have this one's parent.
	Siblings(ctx context.Context) ([]string, error)
}

// Sweepable is a backend with no garbage collector of its own.
type Sweepable interface {
	// Blobs lists manifests too.
	Blobs(ctx context.Context) ([]Blob, error)
	DeleteBlob(ctx context.Context, d digest.Digest) error

	// PutLease writes a lease or renews it.
	PutLease(ctx context.Context, id string, data []byte) error
	// Leases lists the leases whose id starts with prefix.
	Leases(ctx context.Context, prefix string) ([]Lease, error)
	DeleteLease(ctx context.Context, id string) error
}

// Swapper is a backend whose SetTag may be a true compare-and-swap.
type Swapper interface {
	SwapsAtomically() bool
}

// TagTable is a backend that keeps all its tags in one place, where to handle
// one costs as much as to handle all.
type TagTable interface {
	// AllTags returns what each tag names.
	AllTags(ctx context.Context) (map[string]digest.Digest, error)
	DeleteTags(ctx context.Context, tags []string) error
}

// Blob is an entry in a listing. Ages are by the store's own clock.
type Blob struct {
	Digest digest.Digest
	Size   int64
	Age    time.Duration
}

// A lease's id starts with its kind.
const (
	PushLease  = "push-"
	PruneLease = "prune-"
)

// Lease is a small record that its writer renews while it is at work.
type Lease struct {
	ID   string
	Data []byte
	Age  time.Duration
}

// Expect is the condition on a tag's move. The zero value always holds.
type Expect struct {
	Checked bool
	Digest  digest.Digest // empty: the tag must not exist
}

// Check returns ErrConflict unless a tag that names current may be moved to
// next. A tag that is there already passes, so that a write whose
// acknowledgement was lost can be repeated.
func (e Expect) Check(tag string, current, next digest.Digest) error {
	switch {
	case !e.Checked || current == e.Digest || current == next:
		return nil
	case current == "":
		return fmt.Errorf("%w: tag %s does not exist, and was expected to name %s", ErrConflict, tag, e.Digest)
	case e.Digest == "":
		return fmt.Errorf("%w: tag %s exists, and names %s", ErrConflict, tag, current)
	}
	return fmt.Errorf("%w: tag %s names %s, not %s", ErrConflict, tag, current, e.Digest)
}

// TemporaryError is a fault that another attempt may cure.
type TemporaryError struct {
	Err error
	// RetryAfter is how long the server asked us to wait, if it did.
	RetryAfter time.Duration
}

// Temporary marks err as worth another attempt.
func Temporary(err error) error { return &TemporaryError{Err: err} }

func (e *TemporaryError) Error() string { return e.Err.Error() }

func (e *TemporaryError) Unwrap() []error { return []error{e.Err, ErrTemporary} }
