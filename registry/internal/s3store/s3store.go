// Package s3store keeps a repository in an S3 bucket:
//
//	PREFIX/blobs/sha256/HEX   blobs and manifests
//	PREFIX/tags/TAG           a copy of the manifest, so that one read resolves it
//	PREFIX/leases/ID          pushes and prunes at work
//
// It takes credentials and request signing from the AWS SDK, and makes the few
// calls that it needs itself. Each object goes up in one plain PUT under its
// known SHA-256: no parts, aws-chunked encoding or checksum trailers, on which
// S3's imitators differ.
package s3store

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/aws/smithy-go/encoding/httpbinding"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	blobsDir  = "blobs/sha256/"
	tagsDir   = "tags/"
	leasesDir = "leases/"

	// headerDigest lets a reader check an object whose key is not its digest.
	headerDigest = "X-Amz-Meta-Digest"
	maxPutSize   = 5 << 30
	maxLeaseSize = 16 << 20
)

// Store is a prefix in a bucket.
type Store struct {
	bucket     *bucket
	prefix     string
	conditions conditions
}

var (
	_ backend.Backend   = (*Store)(nil)
	_ backend.Sweepable = (*Store)(nil)
)

// New returns the store under prefix. If endpoint is empty, the AWS settings give it.
func New(client *httpx.Client, endpoint, bucketName, prefix string) (*Store, error) {
	b, err := newBucket(client, endpoint, bucketName)
	if err != nil {
		return nil, err
	}
	return &Store{bucket: b, prefix: prefix + "/"}, nil
}

func (s *Store) blobKey(d digest.Digest) string { return s.prefix + blobsDir + d.Encoded() }

// OpenBlob implements backend.Backend.
func (s *Store) OpenBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	req := newRequest(http.MethodGet, s.blobKey(d))
	req.SetRange(offset, length)
	resp, err := s.bucket.do(ctx, req) //nolint:bodyclose // RangeBody takes it over
	if err != nil {
		return nil, err
	}
	return httpx.RangeBody(resp, offset)
}

// StatBlob implements backend.Backend.
func (s *Store) StatBlob(ctx context.Context, d digest.Digest) (int64, error) {
	resp, err := s.bucket.do(ctx, newRequest(http.MethodHead, s.blobKey(d)))
	if err != nil {
		return 0, err
	}
	return resp.ContentLength, resp.Body.Close()
}

// PutBlob implements backend.Backend.
func (s *Store) PutBlob(ctx context.Context, desc ocispec.Descriptor, open backend.Opener) error {
	if desc.Size > maxPutSize {
		return errors.New("it is larger than the limit of 5 GiB for a blob in S3")
	}
	req := newRequest(http.MethodPut, s.blobKey(desc.Digest))
	req.Body, req.Size = open, desc.Size
	req.Header.Set(headerPayloadHash, desc.Digest.Encoded())
	req.Header.Set("Content-Type", "application/octet-stream")
	return s.bucket.call(ctx, req)
}

// LinkBlob copies on the server.
func (s *Store) LinkBlob(ctx context.Context, desc ocispec.Descriptor, from backend.Backend) bool {
	source, ok := from.(*Store)
	if !ok || source.bucket.endpoint != s.bucket.endpoint {
		return false
	}
	req := newRequest(http.MethodPut, s.blobKey(desc.Digest))
	req.Header.Set("X-Amz-Copy-Source", httpbinding.EscapePath("/"+source.bucket.name+"/"+source.blobKey(desc.Digest), false))
	if s.bucket.call(ctx, req) != nil {
		return false
	}
	// A copy that fails late still says 200.
	size, err := s.StatBlob(ctx, desc.Digest)
	return err == nil && size == desc.Size
}

// ReadManifest implements backend.Backend.
func (s *Store) ReadManifest(ctx context.Context, tagOrDigest string) (backend.Manifest, error) {
	d, ok := backend.AsDigest(tagOrDigest)
	if !ok {
		m, _, err := s.readTag(ctx, tagOrDigest)
		return m, err
	}
	body, err := s.OpenBlob(ctx, d, 0, -1)
	if err != nil {
		return backend.Manifest{}, err
	}
	defer body.Close()
	return backend.ReadManifest(body, d)
}

func (s *Store) readTag(ctx context.Context, tag string) (m backend.Manifest, etag string, err error) {
	resp, err := s.bucket.do(ctx, newRequest(http.MethodGet, s.prefix+tagsDir+tag))
	if err != nil {
		return m, "", err
	}
	defer resp.Body.Close()
	m, err = backend.ReadManifest(resp.Body, digest.Digest(resp.Header.Get(headerDigest)))
	return m, resp.Header.Get("ETag"), err
}

// PutManifest implements backend.Backend.
func (s *Store) PutManifest(ctx context.Context, m backend.Manifest) error {
	return s.bucket.call(ctx, newPut(s.blobKey(m.Digest), m.MediaType, m.Data))
}

func newPut(key, mediaType string, data []byte) *request {
	req, d := newRequest(http.MethodPut, key), digest.FromBytes(data)
	req.SetBytes(data)
	req.Header.Set(headerPayloadHash, d.Encoded())
	req.Header.Set(headerDigest, string(d))
	req.Header.Set("Content-Type", mediaType)
	return req
}

// Tags implements backend.Backend.
func (s *Store) Tags(ctx context.Context) ([]string, error) {
	objects, err := s.bucket.list(ctx, s.prefix+tagsDir, "")
	tags := make([]string, len(objects))
	for i, object := range objects {
		tags[i] = object.name
	}
	return tags, err
}

// Siblings implements backend.Backend.
func (s *Store) Siblings(ctx context.Context) ([]string, error) {
	parent, _ := path.Split(strings.TrimSuffix(s.prefix, "/"))
	_, dirs, err := s.bucket.listAll(ctx, parent, "")
	var names []string
	for _, name := range dirs {
		tags, err := s.bucket.list(ctx, parent+name+"/"+tagsDir, "")
		if err != nil {
			return nil, err
		}
		if len(tags) > 0 {
			names = append(names, name)
		}
	}
	return names, err
}

// DeleteTag implements backend.Backend.
func (s *Store) DeleteTag(ctx context.Context, tag string) error {
	return s.delete(ctx, s.prefix+tagsDir+tag)
}

func (s *Store) delete(ctx context.Context, key string) error {
	if err := s.bucket.call(ctx, newRequest(http.MethodDelete, key)); !errors.Is(err, backend.ErrNotFound) {
		return err
	}
	return nil
}

// Blobs implements backend.Sweepable.
func (s *Store) Blobs(ctx context.Context) ([]backend.Blob, error) {
	objects, err := s.bucket.list(ctx, s.prefix+blobsDir, "")
	var blobs []backend.Blob
	for _, object := range objects {
		if d := digest.NewDigestFromEncoded(digest.SHA256, object.name); backend.CheckDigest(d) == nil {
			blobs = append(blobs, backend.Blob{Digest: d, Size: object.size, Age: object.age})
		}
	}
	return blobs, err
}

// DeleteBlob implements backend.Sweepable.
func (s *Store) DeleteBlob(ctx context.Context, d digest.Digest) error {
	return s.delete(ctx, s.blobKey(d))
}

// KeepsVersions reports whether the bucket is known to keep what is deleted.
func (s *Store) KeepsVersions(ctx context.Context) bool {
	if s.bucket.leftMarker.Load() {
		return true
	}
	req := newRequest(http.MethodGet, "")
	req.query = url.Values{"versioning": {""}}
	resp, err := s.bucket.do(ctx, req) //nolint:bodyclose // Decode closes it
	var versioning struct{ Status string }
	return err == nil && httpx.Decode(resp, xml.Unmarshal, &versioning) == nil && versioning.Status == "Enabled"
}

// PutLease implements backend.Sweepable.
func (s *Store) PutLease(ctx context.Context, id string, data []byte) error {
	return s.bucket.call(ctx, newPut(s.prefix+leasesDir+id, "application/json", data))
}

// Leases implements backend.Sweepable.
func (s *Store) Leases(ctx context.Context, prefix string) ([]backend.Lease, error) {
	objects, err := s.bucket.list(ctx, s.prefix+leasesDir, prefix)
	if err != nil {
		return nil, err
	}
	var leases []backend.Lease
	for _, object := range objects {
		switch data, err := s.readLease(ctx, object.name); {
		case err == nil:
			leases = append(leases, backend.Lease{ID: object.name, Data: data, Age: object.age})
		case !errors.Is(err, backend.ErrNotFound):
			return nil, err
		}
	}
	return leases, nil
}

func (s *Store) readLease(ctx context.Context, id string) ([]byte, error) {
	resp, err := s.bucket.do(ctx, newRequest(http.MethodGet, s.prefix+leasesDir+id))
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxLeaseSize))
	if err != nil {
		return nil, err
	}
	if want := resp.Header.Get(headerDigest); want != "" && want != string(digest.FromBytes(data)) {
		return nil, backend.Temporary(fmt.Errorf("lease %s does not match its digest", id))
	}
	return data, nil
}

// DeleteLease implements backend.Sweepable.
func (s *Store) DeleteLease(ctx context.Context, id string) error {
	return s.delete(ctx, s.prefix+leasesDir+id)
}
