package registry_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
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
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func publishSendsOnlyWhatIsMissing(t *testing.T, p *place) {
	store, builds := p.Open(t, "test"), nights(t, 2)
	var done, total int64
	first := must(builds[0].push(t, store, "v", registry.PublishOptions{Progress: func(d, n int64) { done, total = d, n }}))(t)
	wantEqual(t, "first push", []int64{first.Uploaded + first.Linked, done, total}, []int64{first.Size, first.Size, first.Size})
	if p.Proxy != nil {
		writes := slices.DeleteFunc(p.Proxy.Traffic().Log, func(line string) bool { return !strings.HasPrefix(line, "PUT") })
		if last := writes[len(writes)-1]; !strings.HasSuffix(last, "/v") {
			t.Errorf("the last write is %s, not the tag", last)
		}
	}
	second := builds[1].mustPush(t, store, "v")
	if sent := second.Uploaded + second.Linked; sent == 0 || sent > second.Size/2 {
		t.Errorf("a rebuild of %d bytes sent %d", second.Size, sent)
	}
	again := builds[1].mustPush(t, store, "v")
	wantEqual(t, "repeated push", []any{again.Uploaded + again.Linked, again.BuildTag}, []any{int64(0), second.BuildTag})
	wantEqual(t, "previous", second.Previous, first.Digest)
	wantEqual(t, "tags", storetest.RequireWhole(t, store), map[string]digest.Digest{
		"v": builds[1].Digest, first.BuildTag: builds[0].Digest, second.BuildTag: builds[1].Digest,
	})
	_, err := builds[1].push(t, store, first.BuildTag, registry.PublishOptions{})
	wantError(t, err, registry.ErrConflict, "never moves")
}

func publishLinksWithinAStore(t *testing.T, p *place) {
	builds, base, store := nights(t, 2), p.Open(t, "base"), p.Open(t, "test")
	builds[0].mustPush(t, base, "v")
	result := must(builds[1].push(t, store, "v", registry.PublishOptions{From: []registry.Store{base}}))(t)
	if result.Linked < result.Size/2 {
		t.Errorf("only %d of %d bytes were linked", result.Linked, result.Size)
	}
	wantTag(t, store, "v", builds[1].Digest)
}

func failedGateWritesNoTag(t *testing.T, p *place) {
	store, builds := p.Open(t, "test"), nights(t, 2)
	old := builds[0].mustPush(t, store, "v")
	key, keys := newKey(t)
	failed := errors.New("the check failed")
	_, err := builds[1].push(t, store, "v", registry.PublishOptions{Signer: key, BeforeTag: func(_ context.Context, d digest.Digest) error {
		fatal.If(t, verifyTag(t, p.Direct(t, "test"), string(d), keys))
		return failed
	}})
	wantError(t, err, failed)
	wantEqual(t, "tags", storetest.RequireWhole(t, store), map[string]digest.Digest{"v": old.Digest, old.BuildTag: old.Digest})
}

func lastLookCatchesADeletedPack(t *testing.T, p *place) {
	store, b := p.Open(t, "test"), newBuild(t, snapshottest.Options{})
	pack := b.blobs(t)[1].Digest
	_, err := b.push(t, store, "v", registry.PublishOptions{BeforeTag: func(context.Context, digest.Digest) error {
		loseBlob(t, p, "test", pack)
		return nil
	}})
	wantError(t, err, registry.ErrTemporary, string(pack), "missing")
	_, err = registry.Tag(t.Context(), store, string(b.Digest), "v", registry.TagOptions{})
	wantError(t, err, registry.ErrNotFound, "not whole")
	wantTag(t, store, "v", "")
	b.mustPush(t, store, "v")
	wantTag(t, store, "v", b.Digest)
}

func localTemplatesBorrowInheritedPacks(t *testing.T, p *place) {
	builds, base := nights(t, 2), p.Open(t, "test")
	builds[0].mustPush(t, base, "v")
	p.Options.LocalDir = t.TempDir()
	local := storetest.Open(t, "test", p.Options)
	var inherited digest.Digest
	for _, desc := range builds[1].blobs(t) {
		if _, err := base.StatBlob(t.Context(), desc.Digest); err == nil {
			inherited = desc.Digest
			continue
		}
		putBlob(t, local, builds[1].Store.Get(desc.Digest))
	}
	_, err := registry.Publish(t.Context(), local, "dev", builds[1].Manifest, registry.PublishOptions{})
	wantError(t, err, registry.ErrNotFound, "inherited")
	result := must(registry.Publish(t.Context(), local, "dev", builds[1].Manifest, registry.PublishOptions{Base: base}))(t)
	if p.Kind != storetest.Dir && (result.Uploaded != 0 || result.Borrowed == 0) {
		t.Fatalf("the local store downloaded %d bytes and borrowed %d", result.Uploaded, result.Borrowed)
	}
	wantTag(t, local, "dev", builds[1].Digest)
	must(local.StatBlob(t.Context(), inherited))(t)
	must(registry.Publish(t.Context(), local, "again", builds[1].Manifest, registry.PublishOptions{}))(t)

	// A build's staging store is about to be deleted, and may be on another filesystem.
	second := storetest.Open(t, "test", registry.Options{LocalDir: t.TempDir()})
	result = must(registry.Publish(t.Context(), second, "dev", builds[1].Manifest, registry.PublishOptions{From: []registry.Store{builds[1].source, base}}))(t)
	wantEqual(t, "bytes left in a store that is not the base", result.Borrowed, 0)

	elsewhere := storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})
	must(registry.Copy(t.Context(), elsewhere, "v", local, "dev", registry.PublishOptions{}))(t)
	wantTag(t, elsewhere, "v", builds[1].Digest)

	if p.Kind != storetest.Dir { // whose packs were linked
		loseBlob(t, p, "test", inherited)
		_, err = registry.Copy(t.Context(), p.Open(t, "other"), "v", local, "dev", registry.PublishOptions{})
		wantError(t, err, registry.ErrNotFound, string(inherited), p.Ref("test"), "--no-base")
	}
}

func variantDigests(t *testing.T, store registry.Store, tag string) (digests []digest.Digest) {
	t.Helper()
	for _, v := range must(registry.Variants(t.Context(), store, tag))(t) {
		digests = append(digests, v.Digest)
	}
	return digests
}

func variantsShareATag(t *testing.T, p *place) {
	store := p.Open(t, "test")
	skylake, sapphire, newer := variantFor(t, "6/85", 1), variantFor(t, "6/143", 2), variantFor(t, "6/85", 3)
	skylake.mustPush(t, store, "v")
	both := sapphire.mustPush(t, store, "v")
	wantEqual(t, "index after a repeated push", skylake.mustPush(t, store, "v").TagDigest, both.TagDigest)
	newer.mustPush(t, store, "v")
	wantEqual(t, "variants", variantDigests(t, store, "v"), []digest.Digest{newer.Digest, sapphire.Digest})

	must(registry.Tag(t.Context(), store, string(both.TagDigest), "v", registry.TagOptions{}))(t)
	wantEqual(t, "variants after a rollback", variantDigests(t, store, "v"), []digest.Digest{sapphire.Digest, skylake.Digest})
	must(newer.push(t, store, "v", registry.PublishOptions{Replace: true}))(t)
	wantTag(t, store, "v", newer.Digest)
}

func concurrentJobsAllAddTheirVariant(t *testing.T, p *place) {
	if p.Kind == storetest.OCI || p.NoSwap { // where jobs find each other by waiting three times this
		p.Options.RetryDelay = 500 * time.Millisecond
	}
	var builds []build
	for i := range 4 {
		builds = append(builds, variantFor(t, fmt.Sprint("6/", i), uint64(i)))
	}
	var jobs, arrived sync.WaitGroup
	arrived.Add(len(builds))
	for _, b := range builds {
		store, arrive := p.Open(t, "test"), sync.OnceFunc(arrived.Done)
		jobs.Go(func() {
			defer arrive()
			together := func(context.Context, digest.Digest) error { arrive(); arrived.Wait(); return nil }
			if _, err := b.push(t, store, "v", registry.PublishOptions{BeforeTag: together}); err != nil {
				t.Error(err)
			}
		})
	}
	jobs.Wait()
	wantEqual(t, "variants", len(variantDigests(t, p.Direct(t, "test"), "v")), len(builds))
	storetest.RequireWhole(t, p.Direct(t, "test"))
}

func TestLocalStoreStaysBounded(t *testing.T) {
	dir := t.TempDir()
	store := storetest.Open(t, "test", registry.Options{LocalDir: dir})
	var sizes []int64
	for i := range uint64(12) {
		tpl := snapshottest.New(t, snapshottest.Options{Pages: 32, Seed: i, ImageSeed: i})
		storetest.Fill(t, store, tpl)
		must(registry.Publish(t.Context(), store, "dev", tpl.Manifest, registry.PublishOptions{}))(t)
		wantTag(t, store, "dev", tpl.Digest)
		sizes = append(sizes, diskUsage(t, dir))
	}
	if sizes[11] > sizes[2]*11/10 {
		t.Errorf("the store grew with each rebuild: %v", sizes)
	}
	must(registry.Remove(t.Context(), store, "dev"))(t)
	if left := diskUsage(t, dir); left > 200 {
		t.Errorf("%d bytes outlive the last tag", left)
	}
}

func diskUsage(t *testing.T, dir string) (size int64) {
	fatal.If(t, filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			size += info.Size()
		}
		return err
	}))
	return size
}

func TestPublishRefusesWhatIsNoTemplate(t *testing.T) {
	store := storetest.Open(t, "test", registry.Options{LocalDir: t.TempDir()})
	_, err := registry.Publish(t.Context(), store, "v", []byte(`{"schemaVersion":2}`), registry.PublishOptions{})
	wantError(t, err, snapshotfmt.ErrNotTemplate)
}
