package registry_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Ten builds share packs, the second is stable, and a push is under way that
// has the fourth as its base.
func retention(t *testing.T, p *place) {
	store, builds := p.Open(t, "test"), nights(t, 10)
	key, keys := newKey(t)
	var tags []string
	for i, b := range builds {
		opts := registry.PublishOptions{}
		if i < 2 {
			opts.Signer = key
		}
		tags = append(tags, must(b.push(t, store, "nightly", opts))(t).BuildTag)
	}
	must(registry.Tag(t.Context(), store, tags[1], "stable", registry.TagOptions{}))(t)
	wantEqual(t, "builds older than an hour", must(registry.Prune(t.Context(), store, registry.PruneOptions{KeepWithin: time.Hour}))(t).Builds, []string{})

	late := newBuild(t, snapshottest.Options{Seed: 3, Created: time.Now(), Base: builds[3].Template})
	var pruned *registry.PruneResult
	must(late.push(t, store, "next", registry.PublishOptions{Signer: key, BeforeTag: func(ctx context.Context, _ digest.Digest) error {
		pruner, before := p.Direct(t, "test"), storetest.RequireWhole(t, store)
		planned := must(registry.Prune(ctx, pruner, registry.PruneOptions{KeepLast: 3, Grace: -1, DryRun: true}))(t)
		wantEqual(t, "tags after a dry run", storetest.RequireWhole(t, store), before)
		pruned = must(registry.Prune(ctx, pruner, registry.PruneOptions{KeepLast: 3, Grace: -1}))(t)
		wantEqual(t, "what the dry run listed", planned, pruned)
		return nil
	}}))(t)

	wantEqual(t, "deleted builds", pruned.Builds, slices.Concat(tags[:1], tags[2:7]))
	left := storetest.RequireWhole(t, store)
	wantEqual(t, "what is left",
		[]any{len(left), left["stable"], left["nightly"], left["next"], left[tags[7]]},
		[]any{8, builds[1].Digest, builds[9].Digest, late.Digest, builds[7].Digest})
	fatal.If(t, verifyTag(t, store, "stable", keys))
	fatal.If(t, verifyTag(t, store, "next", keys))
	for _, gone := range []string{string(builds[0].Digest), "sha256-" + builds[0].Digest.Encoded() + ".sig"} {
		_, err := store.ReadManifest(t.Context(), gone)
		wantError(t, err, registry.ErrNotFound)
	}
	if p.Kind != storetest.OCI {
		_, err := store.StatBlob(t.Context(), builds[5].blobs(t)[0].Digest)
		wantError(t, err, registry.ErrNotFound)
	}
}

func pruneKeepsEachVariant(t *testing.T, p *place) {
	store := p.Open(t, "test")
	var results []*registry.Result
	for i := range uint64(6) {
		results = append(results, variantFor(t, fmt.Sprint("6/", i%2), i).mustPush(t, store, "v"))
	}
	must(registry.Prune(t.Context(), store, registry.PruneOptions{KeepLast: 2}))(t)
	left := storetest.RequireWhole(t, store)
	for i, result := range results {
		wantEqual(t, fmt.Sprint("whether build ", i, " stays"), left[result.BuildTag] != "", i >= 2)
	}
	must(registry.Tag(t.Context(), store, string(results[3].TagDigest), "v", registry.TagOptions{}))(t)
	wantEqual(t, "the night before", variantDigests(t, store, "v"), []digest.Digest{results[3].Digest, results[2].Digest})
}

func graceSparesUnlistedBlobs(t *testing.T, p *place) {
	if p.Kind == storetest.OCI {
		t.Skip("a registry collects its own blobs")
	}
	store := p.Open(t, "test")
	stray := putBlob(t, store, []byte("a pack whose manifest is still to come"))
	wantEqual(t, "spared", must(registry.Prune(t.Context(), store, registry.PruneOptions{}))(t).Spared, stray.Size)
	must(store.StatBlob(t.Context(), stray.Digest))(t)
	wantEqual(t, "freed", must(registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1}))(t).Freed, stray.Size)
}

// pauseAt holds the requests that match until resume is called.
func pauseAt(p *place, match func(*http.Request) bool) (reached <-chan struct{}, resume func()) {
	arrival, release := make(chan struct{}), make(chan struct{})
	arrive := sync.OnceFunc(func() { close(arrival) })
	p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
		if match(r) {
			arrive()
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
		return testserver.None
	})
	return arrival, sync.OnceFunc(func() { close(release) })
}

// pruneInBackground starts a prune of all but the tagged builds, through the proxy.
func pruneInBackground(t *testing.T, p *place) (wait func()) {
	var pruning sync.WaitGroup
	store := p.Open(t, "test")
	pruning.Go(func() {
		if _, err := registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1}); err != nil {
			t.Error(err)
		}
	})
	return pruning.Wait
}

// The prune has taken its last look, and is about to delete packs that a push
// would find present.
func pushWaitsForAPrune(t *testing.T, p *place) {
	if p.Kind == storetest.OCI {
		t.Skip("a registry collects its own blobs")
	}
	b := newBuild(t, snapshottest.Options{})
	b.mustPush(t, p.Direct(t, "test"), "")
	reached, resume := pauseAt(p, func(r *http.Request) bool {
		return r.Method == http.MethodDelete && strings.Contains(r.URL.Path, "/blobs/")
	})
	wait := pruneInBackground(t, p)
	<-reached
	p.Options.Logf = func(format string, _ ...any) {
		if strings.HasPrefix(format, "waiting for a prune") {
			resume()
		}
	}
	_, err := b.push(t, p.Open(t, "test"), "v", registry.PublishOptions{})
	resume()
	wait()
	fatal.If(t, err)
	wantTag(t, p.Direct(t, "test"), "v", b.Digest)
}

// A whole push comes between the prune's plan and its first deletion.
func pruneSeesALatePush(t *testing.T, p *place) {
	builds := nights(t, 2)
	key, keys := newKey(t)
	for _, b := range builds {
		must(b.push(t, p.Direct(t, "test"), "", registry.PublishOptions{Signer: key}))(t)
	}
	reached, resume := pauseAt(p, isWrite)
	wait := pruneInBackground(t, p)
	<-reached
	_, err := builds[1].push(t, p.Direct(t, "test"), "v", registry.PublishOptions{})
	resume()
	wait()
	fatal.If(t, err)
	wantTag(t, p.Direct(t, "test"), "v", builds[1].Digest)
	fatal.If(t, verifyTag(t, p.Direct(t, "test"), "v", keys))
}

func TestPruneRefusesToGuessAtADamagedTag(t *testing.T) {
	dir := t.TempDir() + "/test"
	store, builds := storetest.Open(t, "file://"+dir, registry.Options{}), nights(t, 2)
	damaged := builds[0].mustPush(t, store, "old")
	builds[1].mustPush(t, store, "new")
	fatal.If(t, os.WriteFile(filepath.Join(dir, "blobs", "sha256", damaged.Digest.Encoded()), []byte("{}"), 0o644))

	_, err := registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1})
	wantError(t, err, snapshotfmt.ErrCorrupt, "sbxbuild rm")
	_, err = builds[1].push(t, store, "old", registry.PublishOptions{})
	wantError(t, err, snapshotfmt.ErrCorrupt, "sbxbuild rm")
	must(builds[1].push(t, store, "old", registry.PublishOptions{Replace: true}))(t)
	for _, entry := range must(registry.List(t.Context(), store))(t) {
		if entry.Damage != "" {
			must(registry.Remove(t.Context(), store, entry.Ref.Tag))(t)
		}
	}
	must(registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1}))(t)
	wantTag(t, store, "new", builds[1].Digest)
}
