package rootcache_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/rootcache"
	"github.com/sbxkit/sbxkit/rootfs"
)

func TestCache(t *testing.T) {
	cache := rootcache.Cache{Dir: filepath.Join(t.TempDir(), "cache"), Limit: 25}
	want := &rootfs.Result{Size: 10, Files: []rootfs.File{{Path: "/caf\xe9"}}}
	put := func(name string) {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(name+"123456789"), 0o600); err != nil {
			t.Fatal(err)
		}
		time.Sleep(20 * time.Millisecond) // file times are coarse
		if err := cache.Put(digest.FromString(name), path, want, t.TempDir()); err != nil {
			t.Fatal(err)
		}
	}
	has := func(name string) bool {
		path := filepath.Join(t.TempDir(), name)
		got, ok := cache.Get(digest.FromString(name), path)
		if data, _ := os.ReadFile(path); ok && (string(data) != name+"123456789" || !cmp.Equal(got, want)) {
			t.Errorf("%s came back as %q, %+v", name, data, got)
		}
		return ok
	}

	put("a")
	put("b")
	has("a")
	put("c")
	if a, b, c := has("a"), has("b"), has("c"); !a || b || !c {
		t.Errorf("kept a: %v, b: %v, c: %v; want the least recently used, b, evicted", a, b, c)
	}

	if err := os.Truncate(filepath.Join(cache.Dir, digest.FromString("a").Encoded(), "rootfs.ext4"), 3); err != nil {
		t.Fatal(err)
	}
	if has("a") {
		t.Error("a truncated entry was used")
	}
	if put("a"); !has("a") {
		t.Error("a damaged entry was not replaced")
	}
}
