package ocistore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	// Docker's types are here so that an image is reported as one, not as missing.
	acceptManifests = ocispec.MediaTypeImageManifest + ", " + ocispec.MediaTypeImageIndex +
		", application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json"
)

// ReadManifest implements backend.Backend. Docker Hub counts each GET of a
// manifest and no HEAD, so a HEAD comes first where we may have the answer, and
// for a writer, who mostly asks for what is not there yet.
func (s *Store) ReadManifest(ctx context.Context, tagOrDigest string) (backend.Manifest, error) {
	want, _ := backend.AsDigest(tagOrDigest)
	if s.writing.Load() || s.known.worthAsking(tagOrDigest) {
		resp, err := s.call(ctx, s.manifestRequest(http.MethodHead, tagOrDigest))
		if errors.Is(err, backend.ErrNotFound) || errors.Is(err, backend.ErrTemporary) {
			return backend.Manifest{}, err
		}
		if m, ok := s.known.get(cmp.Or(want, statedDigest(&resp))); ok && err == nil {
			return m, nil
		}
	}
	resp, err := s.do(ctx, s.manifestRequest(http.MethodGet, tagOrDigest))
	if err != nil {
		return backend.Manifest{}, err
	}
	defer resp.Body.Close()
	m, err := backend.ReadManifest(resp.Body, cmp.Or(want, statedDigest(resp)))
	if err == nil {
		s.Remember(tagOrDigest, m)
	}
	return m, err
}

func (s *Store) manifestRequest(method, tagOrDigest string) *httpx.Request {
	req := s.request(method, "manifests/"+tagOrDigest)
	req.Header.Set("Accept", acceptManifests)
	return req
}

func statedDigest(resp *http.Response) digest.Digest {
	if d := digest.Digest(resp.Header.Get("Docker-Content-Digest")); backend.CheckDigest(d) == nil {
		return d
	}
	return ""
}

// PutManifest implements backend.Backend.
func (s *Store) PutManifest(ctx context.Context, m backend.Manifest) error {
	return s.put(ctx, string(m.Digest), m)
}

func (s *Store) put(ctx context.Context, tagOrDigest string, m backend.Manifest) error {
	s.WillWrite()
	s.Remember(tagOrDigest, m)
	req := s.request(http.MethodPut, "manifests/"+tagOrDigest)
	req.SetBytes(m.Data)
	req.Header.Set("Content-Type", m.MediaType)
	_, err := s.call(ctx, req)
	return err
}

// SetTag looks just before it writes. The protocol has no conditional write.
func (s *Store) SetTag(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) error {
	if expect.Checked {
		current, err := s.ReadManifest(ctx, tag)
		if err != nil && !errors.Is(err, backend.ErrNotFound) {
			return backend.Rereadable(err)
		}
		if err := expect.Check(tag, current.Digest, m.Digest); err != nil {
			return err
		}
	}
	return s.put(ctx, tag, m)
}

// DeleteTag implements backend.Backend. Older registries refuse it.
func (s *Store) DeleteTag(ctx context.Context, tag string) error { return s.delete(ctx, tag) }

// DeleteManifest succeeds if the manifest does not exist. Some registries delete
// its tags too, and others refuse while it has any.
func (s *Store) DeleteManifest(ctx context.Context, d digest.Digest) error {
	err := s.delete(ctx, string(d))
	if httpx.Status(err) == http.StatusMethodNotAllowed {
		return fmt.Errorf("%w: this registry does not allow deletion (%w)", backend.ErrDenied, err)
	}
	return err
}

func (s *Store) delete(ctx context.Context, tagOrDigest string) error {
	_, err := s.call(ctx, s.request(http.MethodDelete, "manifests/"+tagOrDigest))
	if errors.Is(err, backend.ErrNotFound) {
		return nil
	}
	return err
}
