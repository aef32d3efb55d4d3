package ocistore

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"path"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const maxPages = 10_000

// Tags implements backend.Backend.
func (s *Store) Tags(ctx context.Context) ([]string, error) {
	var tags []string
	err := eachPage(ctx, s, s.request(http.MethodGet, "tags/list"), func(page struct{ Tags []string }) error {
		tags = append(tags, page.Tags...)
		return nil
	})
	if errors.Is(err, backend.ErrNotFound) && tags == nil {
		return nil, nil
	}
	return tags, err
}

// Siblings implements backend.Backend.
func (s *Store) Siblings(ctx context.Context) ([]string, error) {
	req := s.request(http.MethodGet, "")
	req.URL.Path = "/v2/_catalog"
	var names []string
	err := eachPage(ctx, s, req, func(page struct{ Repositories []string }) error {
		for _, repo := range page.Repositories {
			if path.Dir(repo) == path.Dir(s.repo) {
				names = append(names, path.Base(repo))
			}
		}
		return nil
	})
	return names, err
}

// Referrers lists up to limit manifests that are attached to subject. The error
// is ErrNotFound if the registry lacks the API.
func (s *Store) Referrers(ctx context.Context, subject digest.Digest, limit int) ([]ocispec.Descriptor, error) {
	var found []ocispec.Descriptor
	errEnough := errors.New("enough")
	err := eachPage(ctx, s, s.request(http.MethodGet, "referrers/"+string(subject)), func(page ocispec.Index) error {
		if found = append(found, page.Manifests...); len(found) >= limit {
			return errEnough
		}
		return nil
	})
	switch {
	case errors.Is(err, errEnough):
		return found[:limit], nil
	case found == nil && (errors.Is(err, httpx.ErrGarbled) || httpx.Status(err) != 0 && !errors.Is(err, backend.ErrTemporary)):
		return nil, backend.ErrNotFound
	case err != nil:
		return nil, err
	}
	return found, nil
}

// eachPage follows a listing from one Link to the next.
func eachPage[Page any](ctx context.Context, s *Store, req *httpx.Request, take func(Page) error) error {
	for range maxPages {
		resp, err := s.do(ctx, req) //nolint:bodyclose // Decode closes it
		if err != nil {
			return err
		}
		var page Page
		if err := httpx.Decode(resp, json.Unmarshal, &page); err != nil {
			return err
		}
		next := nextLink(resp.Header)
		if err := take(page); err != nil || next == "" {
			return err
		}
		if req.URL, err = resp.Request.URL.Parse(next); err == nil {
			err = s.checkTarget(req.URL)
		}
		if err != nil {
			return err
		}
	}
	return errors.New("the list does not end")
}

func nextLink(header http.Header) string {
	for rest := strings.Join(header.Values("Link"), ","); rest != ""; {
		var target string
		target, rest, _ = strings.Cut(strings.TrimPrefix(strings.TrimSpace(rest), "<"), ">")
		var parameters string
		if parameters, rest, _ = strings.Cut(rest, "<"); strings.Contains(parameters, "next") {
			return target
		}
	}
	return ""
}
