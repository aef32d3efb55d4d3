// Package registry keeps templates in directories, S3 buckets and OCI
// registries. All three hold the same bytes under the same digests.
package registry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/dirstore"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
	"github.com/sbxkit/sbxkit/registry/internal/ocistore"
	"github.com/sbxkit/sbxkit/registry/internal/s3store"
)

// Bytes that do not match their digest give snapshotfmt.ErrCorrupt.
var (
	// ErrNotFound means that a tag, manifest or blob is not in the store.
	ErrNotFound = backend.ErrNotFound
	// ErrTemporary means that a fault outlasted the retries, and may yet pass.
	ErrTemporary = backend.ErrTemporary
	// ErrConflict means that a tag does not name what the caller expected, or
	// may not be changed.
	ErrConflict = backend.ErrConflict
	// ErrDenied means that the store refused our credentials, or their absence.
	ErrDenied = backend.ErrDenied
)

// Store is one repository: the tags, manifests and blobs under one name. It is
// a snapshotfmt.Source and Sink, is safe for concurrent use, retries temporary
// faults by itself, and needs no closing.
//
// Store is sealed: only Open makes one. A type that embeds a Store does not
// change what Publish, Copy, Prune and the other functions here do, since they
// go straight to the store inside it. To add behaviour, wrap backend.Backend.
type Store interface {
	// Ref is the reference that the store was opened with.
	Ref() Ref

	// ReadBlob returns length bytes from offset, or all the rest if length is
	// -1. It resumes a broken transfer. The caller verifies the bytes.
	ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error)
	// StatBlob returns a blob's size.
	StatBlob(ctx context.Context, d digest.Digest) (int64, error)
	// PutBlob stores a blob, unless its bytes do not match desc. A partial blob
	// is never visible. It may call open again, to retry.
	PutBlob(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error

	// ReadManifest returns a manifest or an index of any kind, verified.
	ReadManifest(ctx context.Context, tagOrDigest string) ([]byte, error)
	// PutManifest stores a manifest whose blobs are there, and points tag at it
	// unless tag is empty. For templates, use Publish.
	PutManifest(ctx context.Context, tag string, manifest []byte) error

	// Origin is the same store with no mirrors. Read from it again when bytes
	// prove to be wrong.
	Origin() Store

	repository() *repository
}

// Options say how to reach stores. The zero value suits all but local references.
type Options struct {
	// LocalDir holds the local store.
	LocalDir string
	// Mirrors are asked for blobs and manifests, in order, before the origin.
	Mirrors []Mirror
	// Proxy is the URL of an HTTP or SOCKS5 proxy for every request. If it is
	// empty, HTTPS_PROXY, HTTP_PROXY and NO_PROXY hold.
	Proxy string
	// Headers are added to each request to the origin.
	Headers map[string]string
	// S3Endpoint is the URL of an S3 server. If it is empty, AWS_ENDPOINT_URL
	// holds, or else AWS itself.
	S3Endpoint string
	// WillPush asks a registry for the right to push from the first request on.
	// Without it, some deny a read of a repository that does not exist yet.
	WillPush bool
	// ManifestDir, if set, keeps what tags in registries last named, so that to
	// learn that one has not moved takes a HEAD. Docker Hub meters only GETs.
	ManifestDir string

	// Attempts is how often a request is made before its fault is reported.
	// The default is 8.
	Attempts int
	// RetryDelay is the first wait between attempts. It doubles each time. The
	// default is 100 ms.
	RetryDelay time.Duration
	// StallTimeout ends a request that moves no byte for so long. The default is 20 s.
	StallTimeout time.Duration

	// Logf, if not nil, is told of retries, fall-backs and waits.
	Logf func(format string, args ...any)
}

func (o Options) withDefaults() Options {
	if o.Attempts <= 0 {
		o.Attempts = 8
	}
	if o.RetryDelay <= 0 {
		o.RetryDelay = 100 * time.Millisecond
	}
	if o.StallTimeout <= 0 {
		o.StallTimeout = 20 * time.Second
	}
	return o
}

// Open returns the repository of ref. It makes no request and writes nothing.
func Open(_ context.Context, ref Ref, opts Options) (Store, error) {
	r, err := openRepository(ref, opts.withDefaults())
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", ref.Repository(), err)
	}
	return r, nil
}

// LocalNames lists the templates' names in the local store at dir.
func LocalNames(dir string) ([]string, error) { return dirstore.Names(dir) }

func openRepository(ref Ref, opts Options) (*repository, error) {
	origin, err := openBackend(ref, opts)
	if err != nil {
		return nil, err
	}
	mirrors, err := openMirrors(ref, opts)
	if err != nil {
		return nil, err
	}
	r := &repository{ref: ref, opts: opts, log: logging.New(opts.Logf), backend: origin, mirrors: mirrors, lenders: new(lenders)}
	if opts.WillPush && r.oci() != nil {
		r.oci().WillWrite()
	}
	return r, nil
}

func openBackend(ref Ref, opts Options) (backend.Backend, error) {
	switch {
	case ref.path == "":
		return nil, errors.New("the reference is empty")
	case ref.IsLocal() && opts.LocalDir == "":
		return nil, errors.New("a local reference needs Options.LocalDir")
	case ref.IsLocal():
		return dirstore.New(filepath.Join(opts.LocalDir, ref.path)), nil
	case ref.scheme == schemeFile:
		return dirstore.New(ref.path), nil
	}
	client, err := httpx.New(opts.Proxy, opts.Headers, opts.StallTimeout)
	if err != nil {
		return nil, err
	}
	if ref.scheme == schemeS3 {
		return s3store.New(client, opts.S3Endpoint, ref.host, ref.path)
	}
	return ocistore.New(client, ref.host, ref.path, ref.scheme == schemeHTTP)
}
