package registry_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func imitating(t *testing.T, site storetest.Site, habits ...testserver.Habit) *place {
	site.URL = testserver.Imitate(t, site.URL, habits...)
	return site.NewPlace(t)
}

// listen returns what p's stores will have logged.
func listen(p *place) func() string {
	var mu sync.Mutex
	var log strings.Builder
	p.Options.Logf = func(format string, args ...any) {
		mu.Lock()
		defer mu.Unlock()
		fmt.Fprintf(&log, format+"\n", args...)
	}
	return func() string {
		mu.Lock()
		defer mu.Unlock()
		return log.String()
	}
}

// pushTwice makes the tag v and moves it.
func pushTwice(t *testing.T, store registry.Store) (builds []build, results []*registry.Result) {
	t.Helper()
	key, keys := newKey(t)
	builds = nights(t, 2)
	for _, b := range builds {
		results = append(results, must(b.push(t, store, "v", registry.PublishOptions{Signer: key}))(t))
	}
	wantEqual(t, "the tag", variantDigests(t, store, "v"), []digest.Digest{builds[1].Digest})
	fatal.If(t, verifyTag(t, store, "v", keys))
	return builds, results
}

// wantFindings compares what Diagnose finds lacking, as "need" to a phrase in its fix or error.
func wantFindings(t *testing.T, store registry.Store, want map[string]string) {
	t.Helper()
	lacking := 0
	for _, f := range registry.Diagnose(t.Context(), store) {
		if f.Err == nil || errors.Is(f.Err, registry.ErrUntried) {
			continue
		}
		if lacking++; want[f.Need] == "" || !strings.Contains(f.Fix+f.Err.Error(), want[f.Need]) {
			t.Errorf("finding %+v, want %q", f, want[f.Need])
		}
	}
	wantEqual(t, "things lacking", lacking, len(want))
}

func doctorLeavesNothingBehind(t *testing.T, p *place) {
	store, b := p.Open(t, "test"), newBuild(t, snapshottest.Options{})
	b.mustPush(t, store, "latest")
	before, want := storetest.RequireWhole(t, store), map[string]string{}
	if p.NoSwap {
		want["compare and swap"] = "conditional writes"
	}
	wantFindings(t, store, want)
	wantEqual(t, "tags", storetest.RequireWhole(t, store), before)
	wantEqual(t, "garbage", must(registry.Prune(t.Context(), store, registry.PruneOptions{Grace: -1}))(t).Freed, 0)
}

const versioning = `<VersioningConfiguration xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Status>Enabled</Status></VersioningConfiguration>`

func pruneSaysThatVersionsStay(t *testing.T, server *testserver.S3Server) {
	server.MakeBucket(t, "versioned")
	wantEqual(t, "status", testserver.S3Request(t, http.MethodPut, server.URL+"/versioned?versioning", versioning), http.StatusOK)
	blind := registry.Options{S3Endpoint: testserver.Imitate(t, server.URL, testserver.Denies(http.MethodGet, "?versioning"))}
	for bucket, want := range map[string]bool{"versioned": true, testserver.Bucket: false} {
		store := storetest.Open(t, "s3://"+bucket+"/versions", registry.Options{})
		pushTwice(t, store)
		planned := must(registry.Prune(t.Context(), store, registry.PruneOptions{DryRun: true}))(t)
		pruned := must(registry.Prune(t.Context(), storetest.Open(t, store.Ref().String(), blind), registry.PruneOptions{}))(t)
		wantEqual(t, "versioned, in "+bucket, []bool{planned.Versioned, pruned.Versioned}, []bool{want, want})
		wantEqual(t, "tags left", len(storetest.RequireWhole(t, store)), 2)
	}
	wantFindings(t, storetest.Open(t, "s3://versioned/versions", registry.Options{}), map[string]string{"free space": "noncurrent"})
}

func TestImitatedS3Services(t *testing.T) {
	server := testserver.S3(t)
	if server.Fake {
		t.Skip("gofakes3 checks no signatures")
	}
	site := storetest.Site{Kind: storetest.S3, URL: server.URL}
	t.Run("Ceph wants ETags unquoted", func(t *testing.T) {
		p := imitating(t, site, testserver.UnquotedETags())
		pushTwice(t, p.Open(t, "twice"))
		tagComparesAndSwaps(t, p)
		wantFindings(t, p.Open(t, "test"), nil)
	})
	for name, habit := range map[string]testserver.Habit{"B2 refuses": testserver.RefusesConditions(), "Garage ignores": testserver.IgnoresConditions()} {
		t.Run(name+" conditions", func(t *testing.T) {
			p := imitating(t, site, habit)
			p.NoSwap = true
			log := listen(p)
			pushTwice(t, p.Open(t, "twice"))
			wantEqual(t, "warnings", strings.Count(log(), "no conditional writes"), 2)
			runScenarios(t, p.Site, concurrentJobsAllAddTheirVariant, doctorLeavesNothingBehind)
		})
	}
	t.Run("Object Lock wants a checksum", func(t *testing.T) {
		for _, header := range []string{"X-Amz-Checksum-Sha256", "Content-MD5"} {
			pushTwice(t, imitating(t, site, testserver.ObjectLock(header)).Open(t, "test"))
		}
	})
	t.Run("AWS wants its headers signed", func(t *testing.T) {
		p := imitating(t, storetest.Site{Kind: storetest.S3, URL: testserver.FakeS3(t).URL}, testserver.StrictHeaders(), testserver.ObjectLock("X-Amz-Server-Side-Encryption"))
		p.Options.Headers = map[string]string{"x-amz-request-payer": "requester", "x-amz-server-side-encryption": "AES256"}
		pushTwice(t, p.Open(t, "test"))
	})
	t.Run("Alibaba wants the bucket in the host", func(t *testing.T) {
		opts := registry.Options{S3Endpoint: "http://oss.invalid", Proxy: testserver.Imitate(t, server.URL, testserver.BucketInHost())}
		_, err := registry.Variants(t.Context(), storetest.Open(t, server.Ref("hosted"), opts), "v")
		wantError(t, err, nil, "addressing_style virtual")
		t.Setenv("AWS_CONFIG_FILE", t.TempDir()+"/config")
		writeFile(t, os.Getenv("AWS_CONFIG_FILE"), "[default]\ns3 =\n  addressing_style = virtual\n")
		pushTwice(t, storetest.Open(t, server.Ref("hosted"), opts))
	})
	t.Run("a versioned bucket", func(t *testing.T) { pruneSaysThatVersionsStay(t, server) })
	t.Run("doctor names the missing rights", func(t *testing.T) {
		wantFindings(t, imitating(t, site, testserver.Denies(http.MethodDelete, "/")).Open(t, "test"),
			map[string]string{"end a lease": "s3:DeleteObject", "delete a tag": "s3:DeleteObject", "delete a blob": "s3:DeleteObject"})
		wantFindings(t, imitating(t, site, testserver.Denies(http.MethodPut, "/"), testserver.Denies(http.MethodGet, "list-type")).Open(t, "test"), map[string]string{
			"write a lease": "s3:PutObject", "write a blob": "s3:PutObject", "read leases": "s3:ListBucket", "list tags": "s3:ListBucket", "list blobs": "s3:ListBucket",
		})
		wantFindings(t, storetest.Open(t, "s3://absent/test", registry.Options{}), map[string]string{"read latest": "does not exist"})
	})
}

// manifestsIn lists the manifests of a repository in the storage of a registry.
func manifestsIn(t *testing.T, server *testserver.RegistryServer, store registry.Store) []string {
	_, repo, _ := strings.Cut(store.Ref().Repository(), "/")
	return must(filepath.Glob(filepath.Join(server.Dir, "docker/registry/v2/repositories", repo, "_manifests/revisions/sha256/*/link")))(t)
}

func TestImitatedRegistries(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := testserver.Registry(t)
	site := storetest.Site{Kind: storetest.OCI, URL: server.URL}
	t.Run("Quay creates a repository for a push", func(t *testing.T) {
		p := imitating(t, site, testserver.CreatesOnPush())
		_, err := registry.Variants(t.Context(), p.Open(t, "test"), "v")
		wantError(t, err, registry.ErrDenied)
		pushTwice(t, p.Open(t, "pushed"))
		p.Options.WillPush = true
		_, err = registry.Variants(t.Context(), p.Open(t, "test"), "v")
		wantError(t, err, registry.ErrNotFound)
	})
	t.Run("ECR's push policy neither lists nor deletes", func(t *testing.T) {
		p := imitating(t, site, testserver.Denies(http.MethodGet, "/tags/list"), testserver.Denies(http.MethodDelete, "/"))
		store := p.Open(t, "test")
		builds, results := pushTwice(t, store)
		wantEqual(t, "lists", count(p.Proxy.Traffic().Log, "GET", "/tags/list"), 0)
		builds[0].mustPush(t, store, "v")
		variantFor(t, "6/85", 1).mustPush(t, store, "v")
		must(registry.Tag(t.Context(), store, results[1].BuildTag, "stable", registry.TagOptions{}))(t)
		wantFindings(t, store, map[string]string{"list tags": "ecr:ListImages", "delete a tag": "ecr:BatchDeleteImage", "delete a build": "ecr:BatchDeleteImage"})
	})
	t.Run("GitLab gives its reason as a detail", func(t *testing.T) {
		store := imitating(t, site, testserver.ListedTypesOnly()).Open(t, "test")
		_, err := newBuild(t, snapshottest.Options{}).push(t, store, "v", registry.PublishOptions{})
		wantError(t, err, nil, "unknown media type: application/vnd.sbxkit")
		wantFindings(t, store, map[string]string{"write a template's manifest": "unknown media type"})
	})
	t.Run("Google deletes no tagged manifest", func(t *testing.T) {
		p := imitating(t, site, testserver.DeletesOnlyUntagged(http.StatusBadRequest, true))
		store := p.Open(t, "twice")
		_, results := pushTwice(t, store)
		wantEqual(t, "pruned", must(registry.Prune(t.Context(), store, registry.PruneOptions{}))(t).Builds, []string{results[0].BuildTag})
		wantEqual(t, "manifests left", len(manifestsIn(t, server, store)), 2)
		runScenarios(t, p.Site, removeDeletesTagsAndBuilds, doctorLeavesNothingBehind)
	})
	for name, habit := range map[string]testserver.Habit{
		"Docker Hub": testserver.DeletesOnlyUntagged(http.StatusForbidden, false), "GHCR": testserver.DeletesNothing(),
		"a policy without deletion": testserver.Denies(http.MethodDelete, "/"),
	} {
		t.Run(name+" is left as it was", func(t *testing.T) {
			store := imitating(t, site, habit).Open(t, "test")
			_, results := pushTwice(t, store)
			tags, manifests := storetest.RequireWhole(t, store), manifestsIn(t, server, store)
			for _, name := range []string{"v", results[0].BuildTag} {
				_, err := registry.Remove(t.Context(), store, name)
				wantError(t, err, nil, "web console")
			}
			_, err := registry.Prune(t.Context(), store, registry.PruneOptions{})
			wantError(t, err, nil, "web console")
			wantEqual(t, "tags", storetest.RequireWhole(t, store), tags)
			wantEqual(t, "manifests", manifestsIn(t, server, store), manifests)
		})
	}
	t.Run("Docker Hub meters GETs of manifests", func(t *testing.T) {
		p, builds := site.NewPlace(t), nights(t, 2)
		key, keys := newKey(t)
		p.Options.ManifestDir = t.TempDir()
		metered := func() (n int) {
			for _, line := range p.Proxy.Traffic().Log {
				if strings.HasPrefix(line, "GET") && strings.Contains(line, "/manifests/") {
					n++
				}
			}
			return n
		}
		for i, b := range builds {
			must(b.push(t, p.Open(t, "test"), "v", registry.PublishOptions{Signer: key}))(t)
			wantEqual(t, "GETs in a push", metered(), i)
			for _, want := range []int{2, 0, 0} {
				fatal.If(t, verifyTag(t, p.Open(t, "test"), "v", keys))
				wantEqual(t, "GETs in a refresh", metered(), want)
			}
			wantEqual(t, "the tag", variantDigests(t, p.Open(t, "test"), "v"), []digest.Digest{b.Digest})
		}
	})
	t.Run("a signature is on the last page of the referrers", func(t *testing.T) {
		store, b := imitating(t, site, testserver.ReferrersAPI()).Open(t, "test"), newBuild(t, snapshottest.Options{})
		b.mustPush(t, store, "v")
		key, keys := newKey(t)
		refer := func(kind string, layer ocispec.Descriptor) ocispec.Descriptor {
			m := ocispec.Manifest{
				MediaType: ocispec.MediaTypeImageManifest, ArtifactType: kind, Config: putBlob(t, store, []byte("{}")), Layers: []ocispec.Descriptor{layer},
				Subject: &ocispec.Descriptor{MediaType: ocispec.MediaTypeImageManifest, Digest: b.Digest, Size: int64(len(b.Manifest))},
			}
			m.SchemaVersion = 2
			data := must(json.Marshal(m))(t)
			fatal.If(t, store.PutManifest(t.Context(), "", data))
			return ocispec.Descriptor{MediaType: m.MediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
		}
		older := ocispec.Index{MediaType: ocispec.MediaTypeImageIndex, Manifests: []ocispec.Descriptor{refer("application/spdx+json", putBlob(t, store, []byte("an SBOM")))}}
		older.SchemaVersion = 2
		_, repo, _ := strings.Cut(store.Ref().Repository(), "/")
		req := must(http.NewRequest(http.MethodPut, server.URL+"/v2/"+repo+"/manifests/sha256-"+b.Digest.Encoded(), bytes.NewReader(must(json.Marshal(older))(t))))(t)
		req.Header.Set("Content-Type", older.MediaType)
		resp, err := http.DefaultClient.Do(req)
		fatal.If(t, err)
		resp.Body.Close()
		wantEqual(t, "status", resp.StatusCode, http.StatusCreated)
		wantError(t, verifyTag(t, store, "v", keys), nil, "not signed")

		signature := must(key.Sign("test", b.Digest))(t)
		layer := putBlob(t, store, signature.Payload)
		layer.MediaType = "application/vnd.dev.cosign.simplesigning.v1+json"
		layer.Annotations = map[string]string{"dev.cosignproject.cosign/signature": base64.StdEncoding.EncodeToString(signature.Value)}
		refer("application/vnd.dev.cosign.artifact.sig.v1+json", layer)
		fatal.If(t, verifyTag(t, store, "v", keys))
		elsewhere := storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})
		must(registry.Copy(t.Context(), elsewhere, "v", store, "v", registry.PublishOptions{}))(t)
		fatal.If(t, verifyTag(t, elsewhere, "v", keys))
	})
}
