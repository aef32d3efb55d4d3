package registry_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

type (
	place    = storetest.Place
	scenario func(*testing.T, *place)
)

var everyStore = []scenario{
	blobsReadBackInRanges, wrongBlobsAreRefused, ordinaryManifestsAreKept,
	publishSendsOnlyWhatIsMissing, publishLinksWithinAStore, failedGateWritesNoTag, lastLookCatchesADeletedPack,
	localTemplatesBorrowInheritedPacks, variantsShareATag, concurrentJobsAllAddTheirVariant,
	tagComparesAndSwaps, oneOfManySwapsWins, removeDeletesTagsAndBuilds,
	signaturesBindTheName, copyKeepsDigestAndSignature, plantedVariantsAreNotVouchedFor,
	retention, pruneKeepsEachVariant, graceSparesUnlistedBlobs, signedPushesRaceBesideAPrune, doctorLeavesNothingBehind,
}

var overHTTP = []scenario{
	hostsSpendOneRequestEach, readsOutliveEachFault, lastingFaultsAreNamed, pushesOutliveEachFault,
	failedOrDroppedWritesLeaveTheTag, copyRereadsAlteredBlobs,
	killedPush, killedCopy, killedPrune, pushWaitsForAPrune, pruneSeesALatePush,
	tagsOutliveAPrune, pushWaitsForADeletion, losingARaceIsNoFailure, aWrittenTagIsNoFailure,
	mirrorsServeBlobs, badMirrorsFallBack, tagsComeFromTheOrigin, proxyAndHeadersApply,
}

// TestStores is the one suite that every kind of store must pass.
func TestStores(t *testing.T) {
	for _, kind := range []string{storetest.Dir, storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) {
			site := storetest.NewSite(t, kind)
			runScenarios(t, site, everyStore...)
			if kind != storetest.Dir {
				runScenarios(t, site, overHTTP...)
			}
		})
	}
}

func runScenarios(t *testing.T, site storetest.Site, scenarios ...scenario) {
	for _, run := range scenarios {
		name := runtime.FuncForPC(reflect.ValueOf(run).Pointer()).Name()
		t.Run(name[strings.LastIndexByte(name, '.')+1:], func(t *testing.T) {
			t.Parallel()
			run(t, site.NewPlace(t))
		})
	}
}

// build is a template whose blobs are in a directory store.
type build struct {
	*snapshottest.Template
	source registry.Store
}

func newBuild(t *testing.T, opts snapshottest.Options) build {
	t.Helper()
	opts.Pages = 16
	b := build{snapshottest.New(t, opts), storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})}
	storetest.Fill(t, b.source, b.Template)
	return b
}

// nights returns builds that each inherit from the one before.
func nights(t *testing.T, n int) []build {
	t.Helper()
	builds := []build{newBuild(t, snapshottest.Options{})}
	for i := 1; i < n; i++ {
		tpl := snapshottest.New(t, snapshottest.Options{Pages: 16, Seed: uint64(i), Base: builds[i-1].Template})
		storetest.Fill(t, builds[0].source, tpl)
		builds = append(builds, build{tpl, builds[0].source})
	}
	return builds
}

func variantFor(t *testing.T, model string, seed uint64) build {
	t.Helper()
	return newBuild(t, snapshottest.Options{Seed: seed, Platform: snapshotfmt.Platform{
		Arch: "amd64", VMM: "firecracker", VMMVersion: "1.16.1", SnapshotVersion: "10.0.0",
		HostKernel: "6.1.0-18-amd64", HostCPU: snapshotfmt.CPU{Vendor: "GenuineIntel", Model: model},
	}})
}

func (b build) push(t *testing.T, dst registry.Store, tag string, opts registry.PublishOptions) (*registry.Result, error) {
	opts.From = append(opts.From, b.source)
	return registry.Publish(t.Context(), dst, tag, b.Manifest, opts)
}

func (b build) mustPush(t *testing.T, dst registry.Store, tag string) *registry.Result {
	t.Helper()
	return must(b.push(t, dst, tag, registry.PublishOptions{}))(t)
}

func (b build) blobs(t *testing.T) []ocispec.Descriptor {
	return must(snapshotfmt.ParseManifest(b.Manifest))(t).Blobs()
}

func newKey(t *testing.T) (*sign.PrivateKey, sign.Keys) {
	key := must(sign.GenerateKey())(t)
	return key, sign.Keys{key.Public()}
}

func verifyTag(t *testing.T, store registry.Store, tag string, keys sign.Keys) error {
	t.Helper()
	_, err := registry.Verify(t.Context(), store, must(registry.Variants(t.Context(), store, tag))(t)[0], keys)
	return err
}

func blob(data []byte) (ocispec.Descriptor, func() (io.ReadCloser, error)) {
	desc := ocispec.Descriptor{MediaType: "application/octet-stream", Digest: digest.FromBytes(data), Size: int64(len(data))}
	return desc, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
}

func putBlob(t *testing.T, store registry.Store, data []byte) ocispec.Descriptor {
	t.Helper()
	desc, open := blob(data)
	fatal.If(t, store.PutBlob(t.Context(), desc, open))
	return desc
}

func readBlob(t *testing.T, store registry.Store, d digest.Digest, offset, length int64) ([]byte, error) {
	body, err := store.ReadBlob(t.Context(), d, offset, length)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func isWrite(r *http.Request) bool { return r.Method != http.MethodGet && r.Method != http.MethodHead }

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		fatal.If(t, err)
		return value
	}
}

func wantError(t *testing.T, err, kind error, phrases ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got error %v, want %v", err, kind)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Fatalf("error %q does not say %q", err, phrase)
		}
	}
}

func wantEqual[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantTag(t *testing.T, store registry.Store, tag string, want digest.Digest) {
	t.Helper()
	wantEqual(t, "tag "+tag, storetest.RequireWhole(t, store)[tag], want)
}
