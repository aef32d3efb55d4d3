package registry_test

import (
	"bytes"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func readsOutliveEachFault(t *testing.T, p *place) {
	data := snapshottest.Noise(1, 0, 200_000)
	desc := putBlob(t, p.Direct(t, "test"), data)
	p.Options.StallTimeout, p.Options.Attempts = 300*time.Millisecond, 50
	store := p.Open(t, "test")
	for _, fault := range []testserver.Fault{
		testserver.Reset, testserver.Stall, testserver.StallBody, testserver.Throttle,
		testserver.Unavailable, testserver.Truncate, testserver.IgnoreRange,
	} {
		p.Proxy.SetFaults(testserver.Sequence(nil, fault))
		if got := must(readBlob(t, store, desc.Digest, 1000, 150_000))(t); !bytes.Equal(got, data[1000:151_000]) {
			t.Errorf("wrong bytes after a %s", fault)
		}
	}

	// A transfer that keeps moving may break more often than a request may fail.
	other := p.NewPlace(t) // for counters that no abandoned request disturbs
	other.Proxy.SetFaults(testserver.Sequence(nil, testserver.Truncate, testserver.Truncate, testserver.Truncate, testserver.Truncate))
	other.Options.Attempts = 2
	putBlob(t, other.Direct(t, "test"), data)
	if got := must(readBlob(t, other.Open(t, "test"), desc.Digest, 0, -1))(t); !bytes.Equal(got, data) {
		t.Error("wrong bytes after four breaks")
	}
	traffic := other.Proxy.Traffic()
	wantEqual(t, "requests and bytes", []int64{int64(traffic.Requests), traffic.BytesDown}, []int64{5, desc.Size})
}

func lastingFaultsAreNamed(t *testing.T, p *place) {
	b := newBuild(t, snapshottest.Options{})
	b.mustPush(t, p.Direct(t, "test"), "v")
	p.Options.Attempts = 3
	for fault, want := range map[testserver.Fault]struct {
		err      error
		phrase   string
		requests int
	}{
		testserver.Unavailable: {registry.ErrTemporary, "HTTP 503", 3},
		testserver.Deny:        {registry.ErrDenied, "credentials", 1},
		testserver.Alter:       {snapshotfmt.ErrCorrupt, "does not match its digest", 3},
	} {
		p.Proxy.SetFaults(testserver.Seeded(0, 1, fault))
		_, err := registry.Variants(t.Context(), p.Open(t, "test"), "v")
		wantError(t, err, want.err, want.phrase, p.Ref("test:v"))
		wantEqual(t, "requests after "+string(fault), p.Proxy.Traffic().Requests, want.requests)
	}
	p.Options.StallTimeout = 50 * time.Millisecond
	p.Proxy.SetFaults(testserver.Seeded(0, 1, testserver.Stall))
	_, err := readBlob(t, p.Open(t, "test"), b.Digest, 0, -1)
	wantError(t, err, registry.ErrTemporary, "stalled")
}

func pushesOutliveEachFault(t *testing.T, p *place) {
	b := newBuild(t, snapshottest.Options{})
	key, keys := newKey(t)
	p.Options.Attempts = 30
	p.Proxy.SetFaults(testserver.Seeded(1, 0.3, testserver.Reset, testserver.LostReply, testserver.Throttle, testserver.Unavailable, testserver.Truncate))
	var done, total int64
	must(b.push(t, p.Open(t, "test"), "v", registry.PublishOptions{Signer: key, Progress: func(d, n int64) { done, total = d, n }}))(t)
	wantEqual(t, "progress at the end", done, total)
	wantTag(t, p.Direct(t, "test"), "v", b.Digest)
	fatal.If(t, verifyTag(t, p.Direct(t, "test"), "v", keys))
}

// The store fails, or acknowledges and drops, one small object of a push.
func failedOrDroppedWritesLeaveTheTag(t *testing.T, p *place) {
	builds, direct := nights(t, 2), p.Direct(t, "test")
	key, keys := newKey(t)
	builds[0].mustPush(t, direct, "v")
	p.Options.Attempts = 2
	for _, object := range []string{builds[1].blobs(t)[0].Digest.Encoded(), builds[1].Digest.Encoded(), ".sig", "Z-" + builds[1].Digest.Encoded()[:12], "/v"} {
		for _, fault := range []testserver.Fault{testserver.Unavailable, testserver.DropWrite} {
			p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
				if r.Method == http.MethodPut && strings.HasSuffix(r.URL.RequestURI(), object) {
					return fault
				}
				return testserver.None
			})
			_, err := builds[1].push(t, p.Open(t, "test"), "v", registry.PublishOptions{Signer: key})
			wantError(t, err, registry.ErrTemporary)
			wantTag(t, direct, "v", builds[0].Digest)
		}
	}
	must(builds[1].push(t, direct, "v", registry.PublishOptions{Signer: key}))(t)
	wantTag(t, direct, "v", builds[1].Digest)
	fatal.If(t, verifyTag(t, direct, "v", keys))
}

func copyRereadsAlteredBlobs(t *testing.T, p *place) {
	b := newBuild(t, snapshottest.Options{})
	b.mustPush(t, p.Direct(t, "test"), "v")
	isPack := func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, b.blobs(t)[1].Digest.Encoded()) }
	dst := p.Site.NewPlace(t).Direct(t, "test")

	p.Proxy.SetFaults(testserver.Sequence(isPack, testserver.Alter, testserver.Alter, testserver.Alter, testserver.Alter))
	_, err := registry.Copy(t.Context(), dst, "v", p.Open(t, "test"), "v", registry.PublishOptions{})
	wantError(t, err, snapshotfmt.ErrCorrupt)
	wantTag(t, dst, "v", "")
	must(registry.Copy(t.Context(), dst, "v", p.Open(t, "test"), "v", registry.PublishOptions{}))(t)
	wantTag(t, dst, "v", b.Digest)
}

// killStride is 1 in soak runs. Otherwise only the cheap in-process server gets
// a kill at each write, and the real ones at some.
var killStride = 6

// killedAtEveryWrite cuts a job off from its store after its first write, then
// in a fresh store after its second, and so on. Only writes change a store, so
// that covers a kill at any request.
func killedAtEveryWrite(t *testing.T, site storetest.Site, prepare func(registry.Store), job func(registry.Store) error, check func(registry.Store)) {
	stride := killStride
	if site.Fake {
		stride = 1
	}
	for allowed := 1; ; allowed += stride {
		p := site.NewPlace(t)
		p.Options.Attempts, p.Options.Logf = 1, nil
		direct := p.Direct(t, "test")
		prepare(direct)
		var mu sync.Mutex
		writes := 0
		p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
			mu.Lock()
			defer mu.Unlock()
			if writes >= allowed {
				return testserver.Reset
			}
			if isWrite(r) {
				writes++
			}
			return testserver.None
		})
		if job(p.Open(t, "test")) == nil {
			if check(direct); allowed < 2 {
				t.Fatalf("the job made only %d writes", allowed)
			}
			return
		}
		storetest.RequireWhole(t, direct)
		fatal.If(t, job(direct))
		check(direct)
	}
}

func killedPush(t *testing.T, p *place) {
	builds := nights(t, 2)
	killedAtEveryWrite(t, p.Site,
		func(store registry.Store) { builds[0].mustPush(t, store, "v") },
		func(store registry.Store) error {
			_, err := builds[1].push(t, store, "v", registry.PublishOptions{})
			return err
		},
		func(store registry.Store) { wantTag(t, store, "v", builds[1].Digest) })
}

func killedCopy(t *testing.T, p *place) {
	b := newBuild(t, snapshottest.Options{})
	key, keys := newKey(t)
	must(b.push(t, b.source, "v", registry.PublishOptions{Signer: key}))(t)
	killedAtEveryWrite(t, p.Site, func(registry.Store) {},
		func(store registry.Store) error {
			_, err := registry.Copy(t.Context(), store, "v", b.source, "v", registry.PublishOptions{})
			return err
		},
		func(store registry.Store) {
			wantTag(t, store, "v", b.Digest)
			fatal.If(t, verifyTag(t, store, "v", keys))
		})
}

func killedPrune(t *testing.T, p *place) {
	builds := nights(t, 2)
	key, _ := newKey(t)
	killedAtEveryWrite(t, p.Site,
		func(store registry.Store) {
			must(builds[0].push(t, store, "", registry.PublishOptions{Signer: key}))(t)
			builds[1].mustPush(t, store, "v")
		},
		func(store registry.Store) error {
			_, err := registry.Prune(t.Context(), store, registry.PruneOptions{KeepLast: 1, Grace: -1})
			return err
		},
		func(store registry.Store) {
			wantEqual(t, "tags left", len(storetest.RequireWhole(t, store)), 2)
			for _, gone := range []string{string(builds[0].Digest), "sha256-" + builds[0].Digest.Encoded() + ".sig"} {
				_, err := store.ReadManifest(t.Context(), gone)
				wantError(t, err, registry.ErrNotFound)
			}
		})
}
