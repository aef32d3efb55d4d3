package ocistore

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

// OpenBlob implements backend.Backend. It goes straight to where the last read
// was redirected, until that URL expires.
func (s *Store) OpenBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	req := s.request(http.MethodGet, "blobs/"+string(d))
	req.SetRange(offset, length)
	if location, ok := s.locations.Load(d); ok {
		direct := *req
		direct.URL = location.(*url.URL)
		if resp, err := s.do(ctx, &direct); err == nil { //nolint:bodyclose // RangeBody takes it over
			return httpx.RangeBody(resp, offset)
		}
		s.locations.CompareAndDelete(d, location)
	}
	resp, err := s.do(ctx, req) //nolint:bodyclose // RangeBody takes it over
	if err != nil {
		return nil, err
	}
	if final := resp.Request.URL; *final != *req.URL {
		s.locations.Store(d, final)
	}
	return httpx.RangeBody(resp, offset)
}

// StatBlob implements backend.Backend.
func (s *Store) StatBlob(ctx context.Context, d digest.Digest) (int64, error) {
	resp, err := s.call(ctx, s.request(http.MethodHead, "blobs/"+string(d)))
	if err != nil {
		return 0, err
	}
	size := resp.ContentLength
	if resp.StatusCode == http.StatusPartialContent {
		_, size, _ = httpx.ContentRange(&resp)
	}
	if size < 0 {
		return 0, errors.New("the registry does not give its size")
	}
	return size, nil
}

// PutBlob implements backend.Backend. It sends one piece, the only kind of
// upload that every registry takes.
func (s *Store) PutBlob(ctx context.Context, desc ocispec.Descriptor, open backend.Opener) error {
	s.WillWrite()
	resp, err := s.call(ctx, s.request(http.MethodPost, "blobs/uploads/"))
	if err != nil {
		return err
	}
	location, err := s.location(&resp)
	if err != nil {
		return err
	}
	if location.RawQuery != "" { // it may be signed, so it stays as it is
		location.RawQuery += "&"
	}
	location.RawQuery += "digest=" + url.QueryEscape(string(desc.Digest))
	req := httpx.NewRequest(http.MethodPut, location)
	req.Body, req.Size = open, desc.Size
	req.Header.Set("Content-Type", "application/octet-stream")
	_, err = s.call(ctx, req)
	return err
}

// LinkBlob mounts a blob from another repository of the same registry.
func (s *Store) LinkBlob(ctx context.Context, desc ocispec.Descriptor, from backend.Backend) bool {
	source, ok := from.(*Store)
	if !ok || !s.isRegistry(&source.base) || source.repo == s.repo {
		return false
	}
	s.auth.need(scope(source.repo, "pull"))
	s.WillWrite()
	req := s.request(http.MethodPost, "blobs/uploads/")
	req.URL.RawQuery = url.Values{"mount": {string(desc.Digest)}, "from": {source.repo}}.Encode()
	resp, err := s.call(ctx, req)
	return err == nil && resp.StatusCode == http.StatusCreated
}
