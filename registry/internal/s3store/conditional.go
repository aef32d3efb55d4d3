package s3store

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	ifMatch     = "If-Match"
	ifNoneMatch = "If-None-Match"
)

// conditions is what we have learned of a server's conditional writes.
type conditions struct {
	tested   sync.Map    // of header names
	lacking  atomic.Bool // it refuses or ignores them
	unquoted atomic.Bool // it matches an ETag only without its quotes, as Ceph does
}

// SwapsAtomically implements backend.Swapper. It is true until SetTag has found otherwise.
func (s *Store) SwapsAtomically() bool { return !s.conditions.lacking.Load() }

// SetTag is a true compare-and-swap, by a conditional write. Where the server
// has none, it only looks just before it writes.
func (s *Store) SetTag(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) error {
	put := func(header, value string) error {
		req := newPut(s.prefix+tagsDir+tag, m.MediaType, m.Data)
		req.Header.Set("Cache-Control", "no-cache")
		if header != "" {
			req.Header.Set(header, value)
		}
		return s.bucket.call(ctx, req)
	}
	if !expect.Checked {
		return put("", "")
	}
	header := ifNoneMatch
	if expect.Digest != "" {
		header = ifMatch
	}
	if err := s.testCondition(ctx, header, m); err != nil {
		return err
	}
	unquoted := s.conditions.unquoted.Load()
	for refusedETag := ""; ; {
		var value string
		etag, err := s.checkTag(ctx, tag, m, expect)
		switch {
		case err != nil:
			return err
		case !s.SwapsAtomically():
			return put("", "")
		case etag == "":
			header, value = ifNoneMatch, "*"
		default:
			header, value = ifMatch, etag
			if unquoted = unquoted || etag == refusedETag; unquoted {
				value = strings.Trim(etag, `"`)
			}
		}
		switch err := put(header, value); {
		case err == nil:
			s.conditions.unquoted.Store(unquoted)
			return nil
		case isUnimplemented(err):
			s.conditions.lacking.Store(true)
		case !isUnmet(err):
			return err
		case refusedETag != "":
			return backend.Temporary(errors.New("another writer came between"))
		default:
			refusedETag = cmp.Or(etag, "none")
		}
	}
}

// testCondition learns whether the server ignores a header, as Garage does, by
// writing m over its own copy under a condition that cannot hold.
func (s *Store) testCondition(ctx context.Context, header string, m backend.Manifest) error {
	if _, tested := s.conditions.tested.Load(header); tested || s.bucket.isAWS() || !s.SwapsAtomically() {
		return nil
	}
	req := newPut(s.blobKey(m.Digest), m.MediaType, m.Data)
	req.Header.Set(header, map[string]string{ifMatch: `"00000000000000000000000000000000"`, ifNoneMatch: "*"}[header])
	switch err := s.bucket.call(ctx, req); {
	case err == nil || isUnimplemented(err):
		s.conditions.lacking.Store(true)
	// R2 takes one write a second to a key, and is not worth the wait: it has them.
	case errors.Is(err, backend.ErrTemporary) && httpx.Status(err) != http.StatusTooManyRequests:
		return err
	}
	s.conditions.tested.Store(header, true)
	return nil
}

func isUnmet(err error) bool {
	return httpx.Status(err) == http.StatusPreconditionFailed || errors.Is(err, backend.ErrNotFound)
}

func isUnimplemented(err error) bool {
	refusal, ok := errors.AsType[*httpx.StatusError](err)
	return ok && (refusal.Status == http.StatusNotImplemented || refusal.Code == "NotImplemented")
}

// checkTag returns the ETag of a tag that meets expect.
func (s *Store) checkTag(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) (string, error) {
	current, etag, err := s.readTag(ctx, tag)
	if err != nil && !errors.Is(err, backend.ErrNotFound) {
		return "", backend.Rereadable(err)
	}
	return etag, expect.Check(tag, current.Digest, m.Digest)
}
