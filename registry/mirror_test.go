package registry_test

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

// addMirror gives p a mirror on the same site. In S3 it shares p's proxy.
func addMirror(t *testing.T, p *place) *place {
	m := p.NewPlace(t)
	if p.Kind == storetest.S3 {
		m.Proxy = p.Proxy
	}
	p.Options.Mirrors = append(p.Options.Mirrors, registry.Mirror{Origin: p.Ref(""), Location: m.Ref("")})
	return m
}

// concerns reports whether a request's path is in p.
func concerns(p *place, path string) bool {
	prefix := strings.TrimSuffix(p.Ref(""), "/")
	return strings.Contains(path, prefix[strings.LastIndexByte(prefix, '/'):])
}

func faultsIn(p *place, fault testserver.Fault) {
	p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
		if concerns(p, r.URL.Path) {
			return fault
		}
		return testserver.None
	})
}

func mirrorsServeBlobs(t *testing.T, p *place) {
	data := []byte("held by the second mirror alone")
	addMirror(t, p)
	desc := putBlob(t, addMirror(t, p).Direct(t, "test"), data)
	store := p.Open(t, "test")
	wantEqual(t, "range", string(must(readBlob(t, store, desc.Digest, 5, 2))(t)), "by")
	_, err := readBlob(t, store.Origin(), desc.Digest, 0, -1)
	wantError(t, err, registry.ErrNotFound)

	// A mirror's copy must not pass for the origin's when we write.
	b := newBuild(t, snapshottest.Options{})
	b.mustPush(t, addMirror(t, p).Direct(t, "test"), "v")
	b.mustPush(t, p.Open(t, "test"), "v")
	wantTag(t, p.Direct(t, "test"), "v", b.Digest)
}

func badMirrorsFallBack(t *testing.T, p *place) {
	b, mirror := newBuild(t, snapshottest.Options{}), addMirror(t, p)
	b.mustPush(t, p.Direct(t, "test"), "v")
	b.mustPush(t, mirror.Direct(t, "test"), "v")
	pack := b.blobs(t)[1].Digest
	for _, fault := range []testserver.Fault{testserver.Unavailable, testserver.Deny, testserver.Truncate} {
		faultsIn(mirror, fault)
		store := p.Open(t, "test")
		for range 2 {
			mirror.Proxy.Traffic()
			if !bytes.Equal(must(readBlob(t, store, pack, 0, -1))(t), b.Store.Get(pack)) {
				t.Fatalf("wrong bytes after a mirror's %s", fault)
			}
		}
		if log := mirror.Proxy.Traffic().Log; concerns(mirror, strings.Join(log, " ")) {
			t.Errorf("the mirror was asked again after its %s: %v", fault, log)
		}
	}
	faultsIn(mirror, testserver.Alter)
	wantEqual(t, "manifest", string(must(p.Open(t, "test").ReadManifest(t.Context(), string(b.Digest)))(t)), string(b.Manifest))
	dst := storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})
	must(registry.Copy(t.Context(), dst, "v", p.Open(t, "test"), "v", registry.PublishOptions{}))(t)
	wantTag(t, dst, "v", b.Digest)
}

func tagsComeFromTheOrigin(t *testing.T, p *place) {
	builds, stale := nights(t, 2), addMirror(t, p)
	builds[0].mustPush(t, stale.Direct(t, "test"), "v")
	builds[0].mustPush(t, stale.Direct(t, "test"), "deleted")
	builds[1].mustPush(t, p.Direct(t, "test"), "v")
	var log strings.Builder
	p.Options.Logf = func(format string, args ...any) { fmt.Fprintf(&log, format+"\n", args...) }
	store := p.Open(t, "test")
	wantEqual(t, "tag", variantDigests(t, store, "v")[0], builds[1].Digest)
	_, err := registry.Variants(t.Context(), store, "deleted")
	wantError(t, err, registry.ErrNotFound)

	faultsIn(p, testserver.Unavailable)
	wantEqual(t, "tag with the origin down", variantDigests(t, store, "v")[0], builds[0].Digest)
	if !strings.Contains(log.String(), "may be out of date") {
		t.Errorf("no warning in:\n%s", &log)
	}
	// A copy may be signed, so it never takes a mirror's word.
	_, err = registry.Copy(t.Context(), storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{}), "v", store, "v", registry.PublishOptions{})
	wantError(t, err, registry.ErrTemporary)
}

func proxyAndHeadersApply(t *testing.T, p *place) {
	desc := putBlob(t, p.Direct(t, "test"), []byte("data"))
	var seen sync.Map
	proxy := testserver.Proxy(t, p.URL, testserver.ProxyOptions{Faults: func(r *http.Request) testserver.Fault {
		seen.Store(concerns(p, r.URL.Path), r.Header.Get("X-For"))
		r.Header.Del("X-For") // as a proxy does with what is meant for it
		return testserver.None
	}})
	addMirror(t, p)
	p.Options.Mirrors[0].Headers = map[string]string{"x-for": "mirror"}
	p.Options.Proxy, p.Options.Headers = proxy.Host, map[string]string{"X-For": "origin"}
	must(readBlob(t, p.Open(t, "test"), desc.Digest, 0, -1))(t)
	atOrigin, _ := seen.Load(true)
	atMirror, _ := seen.Load(false)
	wantEqual(t, "headers, and requests that went round the proxy", []any{atOrigin, atMirror, p.Proxy.Traffic().Requests}, []any{"origin", "mirror", 0})
}

func TestPullThroughCache(t *testing.T) {
	p := storetest.NewSite(t, storetest.OCI).NewPlace(t)
	builds := nights(t, 2)
	builds[0].mustPush(t, p.Direct(t, "test"), "v")
	cache := testserver.Registry(t, testserver.RegistryOptions{Upstream: p.Proxy.URL})
	p.Options.Mirrors = []registry.Mirror{{Location: cache.Host}}
	pack := builds[0].blobs(t)[1].Digest

	// The cache fills itself in the background, after a first read that it passes on.
	for reads := 0; ; reads++ {
		wantEqual(t, "range", must(readBlob(t, p.Open(t, "test"), pack, 7, 50))(t), builds[0].Store.Get(pack)[7:57])
		if p.Proxy.Traffic().Requests == 0 {
			break
		}
		if reads == 5000 {
			t.Fatal("every read still reaches the origin")
		}
	}
	builds[1].mustPush(t, p.Direct(t, "test"), "v")
	wantTag(t, p.Open(t, "test"), "v", builds[1].Digest)
	cache.Stop()
	wantTag(t, p.Open(t, "test"), "v", builds[1].Digest)
}

func TestBadSettingsAreRefused(t *testing.T) {
	ref := must(registry.ParseRef("127.0.0.1:1/test"))(t)
	for phrase, opts := range map[string]registry.Options{
		"the proxy must be a URL": {Proxy: "ftp://user:hunter2@127.0.0.1"},
		"HTTP does not allow":     {Headers: map[string]string{"X-A": "hunter2\r\nX-B: c"}},
		"must be HOST":            {Mirrors: []registry.Mirror{{Location: "cache"}}},
	} {
		_, err := registry.Open(t.Context(), ref, opts)
		if wantError(t, err, nil, phrase); strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives a secret away", err)
		}
	}
}
