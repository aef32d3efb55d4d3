package cache_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestFormat1TemplateAndCacheStillOpen(t *testing.T) {
	dir := t.TempDir()
	fatal.Check(os.CopyFS(dir, os.DirFS("../../../testdata/format-1")))
	stored := fatal.Must(registry.ParseRef("file://" + dir + "/test:latest"))
	for _, lease := range []*cache.Lease{
		nodeIn(t, dir).lease(fatal.Must(registry.ParseRef("test:latest")), cache.Options{Offline: true}),
		newNode(t).lease(stored, cache.Options{}),
	} {
		sums := ""
		for _, name := range slices.Sorted(slices.Values(snapshotfmt.FileNames())) {
			sums += fmt.Sprintf("%x  %s\n", sha256.Sum256(fatal.Must(os.ReadFile(lease.Bundle.Path(name)))), name)
		}
		if want := string(fatal.Must(os.ReadFile(filepath.Join(dir, "SHA256SUMS")))); sums != want {
			t.Errorf("got\n%swant\n%s", sums, want)
		}
	}

	store := fatal.Must(registry.Open(t.Context(), stored, registry.Options{}))
	template := fatal.Must(snapshotfmt.Open(t.Context(), store, fatal.Must(store.ReadManifest(t.Context(), "latest"))))
	fatal.Must(template.LoadBase(t.Context()))
	stats, inventory := fatal.Must(template.Stats(t.Context())), fatal.Must(template.Inventory(t.Context()))
	if stats.Inherited == 0 || stats.HotPages != 3 || inventory.Packages[0].Name != "bash" || inventory.Files[0].Path != "/etc/motd" {
		t.Errorf("got %+v and %+v", stats, inventory)
	}
}
