// Package storetest runs one test against every kind of store, and judges
// whether a store is sound.
package storetest

import (
	"crypto/rand"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// The kinds of store.
const (
	Dir = "dir"
	S3  = "s3"
	OCI = "oci"
)

// Site is a kind of store, with its server if it has one.
type Site struct {
	Kind string
	URL  string
	// Fake says that gofakes3 stands in for MinIO.
	Fake bool
	// NoSwap says that the S3 server has no conditional writes.
	NoSwap bool
}

// NewSite starts the server for a kind of store.
func NewSite(t testing.TB, kind string, options ...testserver.RegistryOptions) Site {
	t.Helper()
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	switch kind {
	case S3:
		server := testserver.S3(t)
		return Site{Kind: kind, URL: server.URL, Fake: server.Fake}
	case OCI:
		return Site{Kind: kind, URL: testserver.Registry(t, options...).URL}
	}
	return Site{Kind: Dir}
}

// Place is an empty corner of a site, behind a proxy of its own.
type Place struct {
	Site
	// Proxy is nil for a directory.
	Proxy *testserver.ProxyServer
	// Options are those that Open uses. They retry quickly.
	Options registry.Options

	prefix string
}

// NewPlace returns a place that no other test uses.
func (s Site) NewPlace(t testing.TB) *Place {
	p := &Place{Site: s, Options: registry.Options{RetryDelay: time.Millisecond, StallTimeout: time.Minute, Logf: t.Logf}}
	if s.Kind == Dir {
		p.prefix = filepath.Join(t.TempDir(), "store")
		return p
	}
	p.prefix, p.Proxy = strings.ToLower(rand.Text()[:10]), testserver.Proxy(t, s.URL)
	p.Options.S3Endpoint = p.Proxy.URL
	return p
}

// Ref returns the reference to rest, such as "name:tag", through the proxy.
func (p *Place) Ref(rest string) string {
	switch p.Kind {
	case S3:
		return "s3://" + testserver.Bucket + "/" + p.prefix + "/" + rest
	case OCI:
		return p.Proxy.Host + "/" + p.prefix + "/" + rest
	}
	return "file://" + p.prefix + "/" + rest
}

// Open opens the repository name through the proxy.
func (p *Place) Open(t testing.TB, name string) registry.Store {
	t.Helper()
	return Open(t, p.Ref(name), p.Options)
}

// Direct opens the repository name, bypassing the proxy.
func (p *Place) Direct(t testing.TB, name string) registry.Store {
	t.Helper()
	reference := p.Ref(name)
	if p.Kind == OCI {
		reference = p.URL + "/" + p.prefix + "/" + name
	}
	return Open(t, reference, registry.Options{S3Endpoint: p.URL, RetryDelay: time.Millisecond, StallTimeout: time.Minute})
}

// Open opens a reference.
func Open(t testing.TB, reference string, opts registry.Options) registry.Store {
	t.Helper()
	ref, err := registry.ParseRef(reference)
	fatal.If(t, err)
	store, err := registry.Open(t.Context(), ref, opts)
	fatal.If(t, err)
	return store
}

// Fill puts a template's blobs in a store, as a build does when it packs.
func Fill(t testing.TB, store registry.Store, tpl *snapshottest.Template) {
	t.Helper()
	m, err := snapshotfmt.ParseManifest(tpl.Manifest)
	fatal.If(t, err)
	for _, desc := range m.Blobs() {
		if _, err := store.StatBlob(t.Context(), desc.Digest); err == nil {
			continue
		}
		fatal.If(t, store.PutBlob(t.Context(), desc, func() (io.ReadCloser, error) {
			return tpl.Store.ReadBlob(t.Context(), desc.Digest, 0, -1)
		}))
	}
}

// RequireWhole fails the test unless every blob of every template that has a
// tag is there and right. It returns what each tag names.
func RequireWhole(t testing.TB, store registry.Store) map[string]digest.Digest {
	t.Helper()
	entries, err := registry.List(t.Context(), store)
	fatal.If(t, err)
	tags, seen := map[string]digest.Digest{}, map[digest.Digest]bool{}
	for _, entry := range entries {
		if entry.Damage != "" {
			t.Fatalf("%s: %s", entry.Ref, entry.Damage)
		}
		for _, tag := range append(entry.Tags, entry.BuildTag) {
			tags[tag] = entry.Digest
		}
		variants, err := registry.Variants(t.Context(), store, string(entry.Digest))
		fatal.If(t, err)
		for _, v := range variants {
			if v.Digest != entry.Digest { // an index embeds its members, which must also be there themselves
				_, err := store.ReadManifest(t.Context(), string(v.Digest))
				fatal.If(t, err)
			}
			requireBlobs(t, store, v.Manifest, seen)
		}
	}
	delete(tags, "")
	return tags
}

func requireBlobs(t testing.TB, store registry.Store, manifest []byte, seen map[digest.Digest]bool) {
	t.Helper()
	m, err := snapshotfmt.ParseManifest(manifest)
	fatal.If(t, err)
	for _, desc := range m.Blobs() {
		if seen[desc.Digest] {
			continue
		}
		seen[desc.Digest] = true
		body, err := store.ReadBlob(t.Context(), desc.Digest, 0, -1)
		fatal.If(t, err)
		got, err := digest.FromReader(body)
		body.Close()
		if err != nil || got != desc.Digest {
			t.Fatalf("blob %s of %s reads as %s: %v", desc.Digest, m.Digest, got, err)
		}
	}
}
