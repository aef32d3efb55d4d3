package registry_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// The stand-in for MinIO must pass the same suite, or it would fail only on
// machines that lack MinIO.
func TestFakeS3(t *testing.T) {
	site := storetest.Site{Kind: storetest.S3, URL: testserver.FakeS3(t).URL, Fake: true}
	runScenarios(t, site, slices.Concat(everyStore, overHTTP)...)
}

func TestS3(t *testing.T) {
	server := testserver.S3(t)
	if server.Fake {
		t.Skip("gofakes3 checks no credentials")
	}
	open := func(t *testing.T) registry.Store {
		return storetest.Open(t, server.Ref("Team A+ü/test"), registry.Options{})
	}
	desc := putBlob(t, open(t), []byte("data"))
	read := func(t *testing.T, store registry.Store) error {
		_, err := readBlob(t, store, desc.Digest, 0, -1)
		return err
	}

	t.Run("refusals say what to check", func(t *testing.T) {
		wantError(t, read(t, storetest.Open(t, "s3://absent/test", registry.Options{})), nil, "bucket absent does not exist")
		t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
		wantError(t, read(t, open(t)), registry.ErrDenied, "AWS_ACCESS_KEY_ID")
		t.Setenv("AWS_ACCESS_KEY_ID", "")
		wantError(t, read(t, open(t)), registry.ErrDenied, "no AWS credentials were found")
		t.Setenv("AWS_PROFILE", "absent")
		wantError(t, read(t, open(t)), registry.ErrDenied, "profile absent")
	})
	t.Run("a profile is read again when its keys are refused", func(t *testing.T) {
		keys := filepath.Join(t.TempDir(), "credentials")
		for name, value := range map[string]string{
			"AWS_ACCESS_KEY_ID": "", "AWS_PROFILE": "ci", "AWS_SHARED_CREDENTIALS_FILE": keys,
		} {
			t.Setenv(name, value)
		}
		store := open(t)
		for _, secret := range []string{"expired", testserver.SecretKey} {
			profile := fmt.Sprintf("[ci]\naws_access_key_id = %s\naws_secret_access_key = %s\n", testserver.AccessKey, secret)
			fatal.If(t, os.WriteFile(keys, []byte(profile), 0o600))
			err := read(t, store)
			wantEqual(t, fmt.Sprintf("whether the read works with secret %s (%v)", secret, err), err == nil, secret != "expired")
		}
	})
	t.Run("an expired session is a denial, also where the answer has no body", func(t *testing.T) {
		p := storetest.Site{Kind: storetest.S3, URL: server.URL}.NewPlace(t)
		p.Proxy.SetFaults(testserver.Seeded(0, 1, testserver.Expire))
		_, err := p.Open(t, "test").StatBlob(t.Context(), digest.FromString("any"))
		wantError(t, err, registry.ErrDenied, "expired")
	})
	t.Run("a role's keys are renewed before they expire", func(t *testing.T) {
		var asked atomic.Int32
		role := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			life := map[bool]time.Duration{true: 0, false: time.Hour}[asked.Add(1) == 1]
			fmt.Fprintf(w, `{"AccessKeyId":%q,"SecretAccessKey":%q,"Expiration":%q}`,
				testserver.AccessKey, testserver.SecretKey, time.Now().Add(life).Format(time.RFC3339))
		}))
		defer role.Close()
		t.Setenv("AWS_ACCESS_KEY_ID", "")
		t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.URL)
		store := open(t)
		for range 3 {
			fatal.If(t, read(t, store))
		}
		wantEqual(t, "times asked", asked.Load(), 2)
	})
	t.Run("an upload is one plain PUT in bounded memory", func(t *testing.T) {
		const size = 64 << 20
		open := func() (io.ReadCloser, error) {
			zero, err := os.Open("/dev/zero")
			return struct {
				io.Reader
				io.Closer
			}{io.LimitReader(zero, size), zero}, err
		}
		zeros := must(open())(t)
		defer zeros.Close()
		large := ocispec.Descriptor{Digest: must(digest.FromReader(zeros))(t), Size: size}
		strict := testserver.Proxy(t, server.URL, testserver.ProxyOptions{Faults: func(r *http.Request) testserver.Fault {
			if r.ContentLength != size || r.Header.Get("X-Amz-Trailer") != "" || r.Header.Get("Content-Encoding") != "" {
				return testserver.Deny
			}
			return testserver.None
		}})
		store := storetest.Open(t, server.Ref("large"), registry.Options{S3Endpoint: strict.URL})
		if allocated := allocatedBy(func() { fatal.If(t, store.PutBlob(t.Context(), large, open)) }); allocated > size/8 {
			t.Errorf("sending %d bytes allocated %d", size, allocated)
		}
	})
	t.Run("a sparse guest of 4 GiB goes up and comes back without its zeros", func(t *testing.T) {
		const size = 4 << 30
		bundle := snapshottest.NewBundle(t, snapshottest.Options{})
		bundle.Config.Machine.Memory = size
		fatal.If(t, os.Truncate(bundle.Memory, size))
		proxy := testserver.Proxy(t, server.URL)
		store := storetest.Open(t, server.Ref("sparse"), registry.Options{S3Endpoint: proxy.URL})
		allocated := allocatedBy(func() {
			packed := must(snapshotfmt.Pack(t.Context(), bundle, store, snapshotfmt.PackOptions{}))(t)
			must(registry.Publish(t.Context(), store, "v", packed.Manifest, registry.PublishOptions{}))(t)
		})
		opened := must(snapshotfmt.Open(t.Context(), store, must(store.ReadManifest(t.Context(), "v"))(t)))(t)
		var memory unix.Stat_t
		fatal.If(t, unix.Stat(must(opened.Unpack(t.Context(), t.TempDir(), snapshotfmt.UnpackOptions{}))(t).Memory, &memory))
		if sent := proxy.Traffic().BytesUp; allocated > 256<<20 || sent > 2<<20 || memory.Size != size || memory.Blocks*512 > 2<<20 {
			t.Errorf("allocated %d bytes, sent %d, and got back %d in %d blocks", allocated, sent, memory.Size, memory.Blocks)
		}
	})
	t.Run("the region is learned from a refusal, and listings come in pages", func(t *testing.T) {
		var requests atomic.Int32
		aws := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			const page = `<ListBucketResult><IsTruncated>%t</IsTruncated><NextContinuationToken>a/b=</NextContinuationToken>` +
				`<Contents><Key>test/tags/%s</Key></Contents></ListBucketResult>`
			switch requests.Add(1); {
			case !strings.Contains(r.Header.Get("Authorization"), "/eu-west-2/"):
				w.Header().Set("X-Amz-Bucket-Region", "eu-west-2")
				w.WriteHeader(http.StatusMovedPermanently)
			case r.URL.RawQuery == "":
				fmt.Fprint(w, `{"schemaVersion":2}`)
			case r.URL.Query().Get("continuation-token") == "a/b=":
				fmt.Fprintf(w, page, false, "b")
			default:
				fmt.Fprintf(w, page, true, "a")
			}
		}))
		defer aws.Close()
		entries := must(registry.List(t.Context(), storetest.Open(t, "s3://bucket/test", registry.Options{S3Endpoint: aws.URL})))(t)
		wantEqual(t, "tags and requests", []any{entries[0].Tags, requests.Load()}, []any{[]string{"a", "b"}, int32(5)})
	})
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}
