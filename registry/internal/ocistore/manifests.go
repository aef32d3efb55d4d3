package ocistore

import (
	"context"
	"crypto/rand"
	"encoding/json"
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

// ReadManifest implements backend.Backend.
func (s *Store) ReadManifest(ctx context.Context, tagOrDigest string) (backend.Manifest, error) {
	req := s.request(http.MethodGet, "manifests/"+tagOrDigest)
	req.Header.Set("Accept", acceptManifests)
	resp, err := s.do(ctx, req)
	if err != nil {
		return backend.Manifest{}, err
	}
	defer resp.Body.Close()
	want, _ := backend.AsDigest(tagOrDigest)
	if stated := digest.Digest(resp.Header.Get("Docker-Content-Digest")); want == "" && backend.CheckDigest(stated) == nil {
		want = stated
	}
	return backend.ReadManifest(resp.Body, want)
}

// Referrers returns an index of what is attached to subject, or ErrNotFound if
// nothing is or the registry lacks the API.
func (s *Store) Referrers(ctx context.Context, subject digest.Digest) (backend.Manifest, error) {
	resp, err := s.do(ctx, s.request(http.MethodGet, "referrers/"+string(subject)))
	if err != nil {
		if httpx.Status(err) != 0 && !errors.Is(err, backend.ErrTemporary) {
			err = backend.ErrNotFound
		}
		return backend.Manifest{}, err
	}
	defer resp.Body.Close()
	m, err := backend.ReadManifest(resp.Body, "")
	var index ocispec.Index
	if errors.Is(err, backend.ErrTemporary) || err == nil && json.Unmarshal(m.Data, &index) == nil && len(index.Manifests) > 0 {
		return m, err
	}
	return backend.Manifest{}, backend.ErrNotFound
}

// PutManifest implements backend.Backend.
func (s *Store) PutManifest(ctx context.Context, m backend.Manifest) error {
	return s.put(ctx, string(m.Digest), m)
}

func (s *Store) put(ctx context.Context, tagOrDigest string, m backend.Manifest) error {
	s.WillWrite()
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

// DeleteTag implements backend.Backend. Older registries delete only by digest,
// which takes every tag of the manifest along. There the tag first moves to a
// twin, which is the same template under a digest of its own.
func (s *Store) DeleteTag(ctx context.Context, tag string) error {
	err := s.delete(ctx, tag)
	if status := httpx.Status(err); status != http.StatusBadRequest && status != http.StatusMethodNotAllowed {
		return err
	}
	m, err := s.ReadManifest(ctx, tag)
	if errors.Is(err, backend.ErrNotFound) {
		return nil
	}
	if err != nil {
		return backend.Rereadable(err)
	}
	twin, err := twinOf(m)
	if err != nil {
		return err
	}
	// The first round, by digest, proves that we may delete before the tag is touched.
	for _, under := range []string{string(twin.Digest), tag} {
		if err := s.put(ctx, under, twin); err != nil {
			return err
		}
		if err := s.DeleteManifest(ctx, twin.Digest); err != nil {
			return err
		}
	}
	return nil
}

func twinOf(m backend.Manifest) (backend.Manifest, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(m.Data, &fields); err != nil || fields == nil {
		return m, errors.New("the tag names no manifest that we can read")
	}
	fields["annotations"] = json.RawMessage(`{"io.sbxkit.deleting":"` + rand.Text() + `"}`)
	data, err := json.Marshal(fields)
	if err != nil {
		return m, err
	}
	return backend.NewManifest(data)
}

// DeleteManifest implements backend.ManifestDeleter.
func (s *Store) DeleteManifest(ctx context.Context, d digest.Digest) error {
	err := s.delete(ctx, string(d))
	if httpx.Status(err) == http.StatusMethodNotAllowed {
		return fmt.Errorf("%w: this registry does not allow deletion: turn that on, or use its own retention rules", backend.ErrDenied)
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
