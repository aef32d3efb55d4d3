package cache_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/registry"
)

// unrelated publishes templates that share nothing, and take 1.8 MiB each.
func unrelated(t *testing.T, count uint64) (refs []registry.Ref, templates []*snapshottest.Template) {
	for i := range count {
		ref, tpl := dirRef(t, fmt.Sprint("t", i)), snapshottest.New(t, snapshottest.Options{Seed: i, ImageSeed: i})
		publish(t, ref, tpl)
		refs, templates = append(refs, ref), append(templates, tpl)
	}
	return refs, templates
}

func (n *node) requireKept(templates []*snapshottest.Template, want string) {
	n.t.Helper()
	got := ""
	for i, tpl := range templates {
		if n.has(tpl) {
			got += fmt.Sprint(i)
		}
	}
	if got != want {
		n.t.Errorf("the cache has templates %q, want %q", got, want)
	}
}

func TestSizeCapEvictsTheLeastRecentlyUsedButNotRunningOrWanted(t *testing.T) {
	refs, templates := unrelated(t, 5)
	n := newNode(t, func(c *config.Config) { c.CacheSize = 8 << 20 })
	running := n.lease(refs[0], cache.Options{})
	for _, i := range []int{1, 2, 3, 2} {
		n.get(refs[i], cache.Options{}, templates[i])
	}
	fatal.Check(n.Want([]digest.Digest{templates[1].Digest}, logging.New(t.Logf)))
	n.get(refs[4], cache.Options{}, templates[4])
	n.requireKept(templates, "0124")

	planned := fatal.Must(n.GC(cache.GCOptions{All: true, DryRun: true}))
	n.requireKept(templates, "0124")
	if done := fatal.Must(n.GC(cache.GCOptions{All: true})); len(done.Removed) != 2 || done.Freed != planned.Freed || done.Freed < 3<<20 {
		t.Errorf("removed %+v; the dry run said %+v", done, planned)
	}
	n.requireKept(templates, "01")
	snapshottest.RequireSameFiles(t, &running.Bundle, templates[0].Bundle)

	running.Close()
	fatal.Must(n.GC(cache.GCOptions{MaxSize: 1}))
	n.requireKept(templates, "1")
	n.get(refs[0], cache.Options{}, templates[0])
}

func TestGCRemovesSupersededVersionsAndAbandonedPulls(t *testing.T) {
	refs, templates := unrelated(t, 3)
	n := newNode(t)
	n.get(refs[0], cache.Options{}, templates[0])
	publish(t, refs[0], templates[1])
	n.get(refs[0], cache.Options{Refresh: true}, templates[1])
	partial := filepath.Dir(n.get(refs[2], cache.Options{}, templates[2]).Bundle.Memory)
	fatal.Check(os.Remove(filepath.Join(partial, "whole.json")))

	for _, want := range []int{0, 2} {
		if got := fatal.Must(n.GC(cache.GCOptions{})).Removed; len(got) != 1 || got[0].Digest != templates[want].Digest {
			t.Fatalf("removed %+v, want template %d", got, want)
		}
		_ = os.Chtimes(filepath.Join(partial, "manifest.json"), time.Time{}, time.Now().Add(-25*time.Hour))
	}
	n.requireKept(templates, "1")
}

func TestVerifyFindsSilentDamageOffline(t *testing.T) {
	refs, templates := unrelated(t, 2)
	n := newNode(t)
	n.get(refs[0], cache.Options{}, templates[0])
	scribble(n.get(refs[1], cache.Options{}, templates[1]).Bundle.Rootfs, 12345, true)
	fatal.Check(os.RemoveAll(storeDir(refs[0])))
	verdicts := fatal.Must(n.Verify(t.Context()))
	if len(verdicts) != 2 || verdicts[0].Damage != "" || verdicts[1].Damage == "" {
		t.Errorf("got %+v", verdicts)
	}
	n.requireKept(templates, "0")
	n.get(refs[1], cache.Options{}, templates[1])
}

func TestDropTakesOneNameAndWaitsForItsUsers(t *testing.T) {
	refs, templates := unrelated(t, 3)
	n := newNode(t)
	running := n.lease(refs[0], cache.Options{})
	n.get(refs[1], cache.Options{}, templates[1])
	n.get(refs[2], cache.Options{}, templates[2])
	n.get(refs[2].WithDigest(templates[2].Digest), cache.Options{}, templates[2])
	fatal.Must(n.Drop("t0"))
	n.requireKept(templates, "012")
	fatal.Check(running.Close())
	fatal.Must(n.Drop("t2"))
	n.requireKept(templates, "1")
}
