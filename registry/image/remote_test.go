package image_test

import (
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
)

func TestRegistry(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := testserver.Registry(t)
	proxy := testserver.Proxy(t, server.URL)
	local := expectSample(t, sample(t), image.Options{})
	name := proxy.Host + "/team/kit:v1"
	fatal.Must(image.Write(t.Context(), name, local))
	options := func() image.Options {
		return image.Options{CacheDir: t.TempDir(), Registry: registry.Options{Attempts: 4, RetryDelay: time.Millisecond}}
	}

	t.Run("both ways with skopeo", func(t *testing.T) {
		skopeo(t, "--format=v2s2", "docker://"+name, "docker://"+server.Ref("docker:v1"))
		skopeo(t, "--all", multiPlatform(t), "docker://"+server.Ref("multi:latest"))
		expectSample(t, "docker://"+server.Ref("docker:v1"), image.Options{})
		expectSample(t, server.Ref("multi"), options())
	})

	t.Run("a blob is downloaded once", func(t *testing.T) {
		opts := options()
		proxy.Traffic()
		if got := fatal.Must(image.Open(t.Context(), name, opts)).Digest; got != local.Digest || proxy.Traffic().Requests != 2 {
			t.Errorf("digest %s, or more was fetched than the manifest and the configuration", got)
		}
		for _, c := range []struct {
			name     string
			requests int
		}{{name, 3}, {name, 1}, {name + "@" + local.Digest, 0}} {
			expectSample(t, c.name, opts)
			if traffic := proxy.Traffic(); traffic.Requests != c.requests {
				t.Errorf("want %d requests: %q", c.requests, traffic.Log)
			}
		}
	})

	t.Run("a damaged cache heals", func(t *testing.T) {
		opts := options()
		layer := expectSample(t, name, opts).Layers[0]
		fatal.If(t, os.WriteFile(filepath.Join(opts.CacheDir, "blobs/sha256", layer.Digest.Encoded()), make([]byte, layer.Size), 0o644))
		r := fatal.Must(layer.Open())
		defer r.Close()
		if _, err := io.ReadAll(r); !errors.Is(err, image.ErrCorrupt) {
			t.Errorf("got %v", err)
		}
		expectSample(t, name, opts)
	})

	t.Run("old blobs are collected", func(t *testing.T) {
		opts := options()
		fatal.Must(image.Open(t.Context(), name, opts))
		old := filepath.Join(opts.CacheDir, "blobs/sha256/old")
		fatal.If(t, errors.Join(os.WriteFile(old, nil, 0o644), os.Chtimes(old, time.Time{}, time.Now().AddDate(0, -2, 0))))
		expectSample(t, name, opts)
		if left := fatal.Must(filepath.Glob(filepath.Dir(old) + "/*")); len(left) != 4 {
			t.Errorf("the cache has %q", left)
		}
	})

	t.Run("faults", func(t *testing.T) {
		defer proxy.SetFaults(nil)
		ofLayer := func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, local.Layers[0].Digest.String()) }
		proxy.SetFaults(testserver.Sequence(ofLayer, testserver.Throttle, testserver.Truncate, testserver.Alter, testserver.Reset))
		expectSample(t, name, options())

		proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Unavailable })
		if _, err := image.Open(t.Context(), name, options()); !errors.Is(err, registry.ErrTemporary) {
			t.Errorf("got %v", err)
		}
	})

	t.Run("mistakes", func(t *testing.T) {
		if _, err := image.Open(t.Context(), server.Ref("team/kit:none"), options()); !errors.Is(err, registry.ErrNotFound) {
			t.Errorf("got %v", err)
		}
		_, err := image.Write(t.Context(), server.Ref("team/kit@sha256:"+strings.Repeat("0", 64)), local)
		wantError(t, err, "name a tag")
	})
}
