package registry_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func dockerLogin(t *testing.T, host, password string) {
	auth := base64.StdEncoding.EncodeToString([]byte(testserver.User + ":" + password))
	config := fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, host, auth)
	fatal.If(t, os.WriteFile(filepath.Join(os.Getenv("DOCKER_CONFIG"), "config.json"), []byte(config), 0o600))
}

func count(log []string, prefix, part string) int {
	return len(slices.DeleteFunc(slices.Clone(log), func(line string) bool {
		return !strings.HasPrefix(line, prefix) || !strings.Contains(line, part)
	}))
}

func TestHostedRegistry(t *testing.T) {
	const life = 2 * time.Second
	p := storetest.NewSite(t, storetest.OCI, testserver.RegistryOptions{
		TokenLife: life, Password: "secret", RedirectLife: life, MaxBlobSize: 64 << 20,
	}).NewPlace(t)
	dockerLogin(t, p.Proxy.Host, "secret")
	store, b := p.Open(t, "test"), newBuild(t, snapshottest.Options{})
	isUpload := func(r *http.Request) bool {
		return r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/uploads/")
	}
	faults := testserver.Sequence(isUpload, testserver.Throttle, testserver.Reset)
	p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
		fault := faults(r)
		if fault == testserver.Throttle {
			time.Sleep(life) // the token expires in the middle of the push
		}
		return fault
	})
	b.mustPush(t, store, "v")
	log := p.Proxy.Traffic().Log
	if uploads := count(log, "PUT", "/uploads/"); uploads != len(b.blobs(t))+2 || count(log, "GET", "/token") < 2 {
		t.Errorf("%d blobs and two faults took:\n%s", len(b.blobs(t)), strings.Join(log, "\n"))
	}
	b.mustPush(t, store, "v")
	wantEqual(t, "uploads in a repeated push", count(p.Proxy.Traffic().Log, "P", "/uploads/"), 0)

	pack, reader := b.blobs(t)[1].Digest, p.Open(t, "test")
	read := func() { wantEqual(t, "range", must(readBlob(t, reader, pack, 3, 9))(t), b.Store.Get(pack)[3:12]) }
	began := time.Now()
	for range 5 {
		read()
	}
	// A challenge, a token and a redirect, which then serves all five.
	if traffic := p.Proxy.Traffic(); traffic.Requests != 3 && time.Since(began) < life {
		t.Errorf("five reads took %v", traffic.Log)
	}
	time.Sleep(life)
	read()

	other := p.Open(t, "other")
	if result := must(registry.Copy(t.Context(), other, "v", store, "v", registry.PublishOptions{}))(t); result.Linked == 0 {
		t.Error("nothing was mounted")
	}
	must(registry.Remove(t.Context(), other, "v"))(t)
	wantTag(t, store, "v", b.Digest)

	dockerLogin(t, p.Proxy.Host, "revoked")
	_, err := registry.Variants(t.Context(), p.Open(t, "test"), "v")
	wantError(t, err, registry.ErrDenied, "docker login "+p.Proxy.Host)
}

func TestPlainRegistry(t *testing.T) {
	p := storetest.NewSite(t, storetest.OCI, testserver.RegistryOptions{Password: "secret", NoDelete: true, MaxBlobSize: 1 << 20}).NewPlace(t)
	store, builds := p.Open(t, "test"), nights(t, 2)
	dockerLogin(t, "elsewhere.example", "secret")
	_, err := builds[0].push(t, store, "v", registry.PublishOptions{})
	wantError(t, err, registry.ErrDenied, "no credentials were sent")

	dockerLogin(t, p.Proxy.Host, "secret")
	for _, b := range builds {
		b.mustPush(t, store, "v")
	}
	_, err = registry.Remove(t.Context(), store, "v")
	wantError(t, err, registry.ErrDenied, "does not allow deletion")
	_, err = registry.Prune(t.Context(), store, registry.PruneOptions{})
	wantError(t, err, registry.ErrDenied, "does not allow deletion")
	wantTag(t, store, "v", builds[1].Digest)

	desc, open := blob(make([]byte, 1<<20+1))
	wantError(t, store.PutBlob(t.Context(), desc, open), nil, "413")
}

// These are habits of servers and caches that we cannot run here.
func TestServerHabits(t *testing.T) {
	const content = "0123456789"
	desc, _ := blob([]byte(content))
	serve := func(t *testing.T, handler http.HandlerFunc) registry.Store {
		server := httptest.NewServer(handler)
		t.Cleanup(server.Close)
		return storetest.Open(t, server.URL+"/test", registry.Options{Attempts: 2, RetryDelay: time.Millisecond})
	}
	partial := func(w http.ResponseWriter, first, last int) {
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, len(content)))
		w.WriteHeader(http.StatusPartialContent)
		fmt.Fprint(w, content[first:last+1])
	}
	t.Run("a shorter range is continued", func(t *testing.T) {
		store := serve(t, func(w http.ResponseWriter, r *http.Request) {
			first := int(r.Header.Get("Range")[len("bytes=")] - '0')
			partial(w, first, min(first+2, len(content)-1))
		})
		wantEqual(t, "rest", string(must(readBlob(t, store, desc.Digest, 2, -1))(t)), content[2:])
	})
	t.Run("another range is refused", func(t *testing.T) {
		_, err := readBlob(t, serve(t, func(w http.ResponseWriter, _ *http.Request) { partial(w, 0, 3) }), desc.Digest, 4, 4)
		wantError(t, err, registry.ErrTemporary, "asked for bytes from 4")
	})
	t.Run("Retry-After is honoured", func(t *testing.T) {
		store, began := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "1")
			http.Error(w, `{"errors":[{"code":"TOOMANYREQUESTS","message":"slow\u001b[2J\ndown"}]}`, http.StatusTooManyRequests)
		}), time.Now()
		_, err := readBlob(t, store, desc.Digest, 0, -1)
		wantError(t, err, registry.ErrTemporary, "slow [2J down")
		wantEqual(t, "whether a second passed", time.Since(began) >= time.Second, true)
	})
	t.Run("tags come in pages", func(t *testing.T) {
		store := serve(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case strings.Contains(r.URL.Path, "/manifests/"):
				fmt.Fprint(w, `{"schemaVersion":2}`)
			case r.URL.Query().Has("last"):
				fmt.Fprint(w, `{"tags":["b"]}`)
			default:
				w.Header().Set("Link", `</v2/test/tags/list?last=a>; rel="next"`)
				fmt.Fprint(w, `{"tags":["a"]}`)
			}
		})
		wantEqual(t, "tags", must(registry.List(t.Context(), store))(t)[0].Tags, []string{"a", "b"})
	})
	t.Run("an untrusted certificate is no passing fault", func(t *testing.T) {
		server := httptest.NewTLSServer(http.NotFoundHandler())
		defer server.Close()
		useAWS(t, server.URL, "", "AWS_ACCESS_KEY_ID="+testserver.AccessKey, "AWS_SECRET_ACCESS_KEY="+testserver.SecretKey)
		_, err := readBlob(t, storetest.Open(t, "s3://bucket/test", registry.Options{S3Endpoint: server.URL}), desc.Digest, 0, -1)
		wantError(t, err, nil, "SSL_CERT_FILE")
		wantEqual(t, "whether it was retried", strings.Contains(err.Error(), "attempts"), false)
	})
}
