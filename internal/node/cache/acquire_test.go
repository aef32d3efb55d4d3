package cache_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func storeDir(ref registry.Ref) string { return strings.TrimPrefix(ref.Repository(), "file://") }

func TestCachedTagNeedsNoStoreUntilRefreshed(t *testing.T) {
	n, ref := newNode(t), dirRef(t, "test:nightly")
	old, next := snapshottest.New(t, snapshottest.Options{}), snapshottest.New(t, snapshottest.Options{Seed: 1})
	publish(t, ref, old)
	if l := n.get(ref, cache.Options{}, old); l.Cached || !l.Resolved {
		t.Errorf("first: %+v", l)
	}
	publish(t, ref, next)
	if l := n.get(ref, cache.Options{}, old); !l.Cached || l.Resolved || l.Downloaded != 0 {
		t.Errorf("second: %+v", l)
	}
	n.get(ref, cache.Options{Refresh: true}, next)

	for _, move := range [][2]*snapshottest.Template{{next, old}, {old, next}} { // rolled back, and forward again
		before, tpl := n.get(ref, cache.Options{Refresh: true}, move[0]), move[1]
		publish(t, ref, tpl)
		if l := n.get(ref, cache.Options{Refresh: true}, tpl); before.Previous != "" || !l.Cached || l.Previous != before.Digest {
			t.Errorf("after %+v: %+v", before, l)
		}
	}

	fatal.Check(os.RemoveAll(storeDir(ref)))
	if err := n.failure(ref, cache.Options{Refresh: true}); !errors.Is(err, registry.ErrNotFound) {
		t.Errorf("got %v", err)
	}
	n.get(ref, cache.Options{}, next)
	n.get(ref.WithDigest(old.Digest), cache.Options{Refresh: true}, old)
	if err := n.failure(ref.WithTag("other"), cache.Options{Offline: true}); !errors.Is(err, cache.ErrNotCached) {
		t.Errorf("got %v", err)
	}
}

func TestLocalTagFollowsTheStoreAndAdoptNeedsNoPull(t *testing.T) {
	n, ref := newNode(t), fatal.Must(registry.ParseRef("test:latest"))
	var builds []*snapshottest.Template
	for seed := range uint64(3) {
		tpl := snapshottest.New(t, snapshottest.Options{Seed: seed})
		builds = append(builds, tpl)
		publishWith(t, registry.Options{LocalDir: n.dirs.Store()}, ref, tpl)
		adopted := seed > 0
		if adopted {
			fatal.Check(n.Adopt(t.Context(), ref, tpl.Manifest, tpl.Bundle))
		}
		if l := n.get(ref, cache.Options{}, tpl); l.Cached != adopted {
			t.Errorf("build %d: %+v", seed, l)
		}
	}
	if n.has(builds[1]) {
		t.Error("a build that was replaced is still cached")
	}
}

func TestConcurrentPullsDownloadOnce(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	ref, proxy := served(t, tpl)
	n := newNode(t)
	var pulls sync.WaitGroup
	for range 6 {
		pulls.Go(func() { fatal.Must(n.Acquire(t.Context(), ref, cache.Options{})).Close() })
	}
	pulls.Wait()
	n.get(ref, cache.Options{}, tpl)
	if got := proxy.Traffic().BytesDown; got > tpl.Stats.Total*102/100 {
		t.Errorf("downloaded %d bytes of a template of %d", got, tpl.Stats.Total)
	}
}

func TestNewVersionFetchesOnlyWhatIsNewAndSharesFiles(t *testing.T) {
	old := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	next := snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, Base: old})
	ref, proxy := served(t, old)
	n := newNode(t)
	first := n.get(ref, cache.Options{}, old)
	publish(t, ref, next)
	proxy.Traffic()
	second := n.get(ref, cache.Options{Refresh: true}, next)
	if got := proxy.Traffic().BytesDown; got > next.Stats.New*102/100 || next.Stats.New > old.Stats.New/2 {
		t.Errorf("pulled %d bytes for a push of %d", got, next.Stats.New)
	}
	if !os.SameFile(fatal.Must(os.Stat(first.Bundle.Rootfs)), fatal.Must(os.Stat(second.Bundle.Rootfs))) {
		t.Error("the rootfs is not shared")
	}
}

func TestSilentDamageDoesNotPassToTheNextVersion(t *testing.T) {
	for _, name := range []string{snapshotfmt.FileRootfs, snapshotfmt.FileMemory} {
		n, ref := newNode(t), dirRef(t, "test:latest")
		old := snapshottest.New(t, snapshottest.Options{Pages: 1024})
		next := snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, Base: old})
		publish(t, ref, old)
		scribble(n.get(ref, cache.Options{}, old).Bundle.Path(name), 600*pageSize, true)
		publish(t, ref, next)
		n.get(ref, cache.Options{Refresh: true}, next)
	}
}

func TestChangedFilesAreRefusedByDigestAndPulledAgain(t *testing.T) {
	tpl, other := snapshottest.New(t, snapshottest.Options{}), snapshottest.New(t, snapshottest.Options{Seed: 1})
	ref := dirRef(t, "test:latest")
	publish(t, ref, tpl)
	for name, damage := range map[string]func(b snapshotfmt.Bundle){
		"a write": func(b snapshotfmt.Bundle) { scribble(b.Memory, 5, false) },
		"another build's disk": func(b snapshotfmt.Bundle) {
			fatal.Check(errors.Join(os.Remove(b.Scratch), os.Link(other.Bundle.Scratch, b.Scratch)))
		},
		"a missing file": func(b snapshotfmt.Bundle) { fatal.Check(os.Remove(b.VMState)) },
		"writes lost in a reboot": func(b snapshotfmt.Bundle) {
			scribble(b.Memory, 5, true)
			path := filepath.Join(filepath.Dir(b.Memory), "whole.json")
			fatal.Check(os.WriteFile(path, regexp.MustCompile(`"boot `).ReplaceAll(fatal.Must(os.ReadFile(path)), []byte(`"boot before`)), 0o600))
		},
	} {
		n, log := newNode(t), ""
		damage(n.get(ref, cache.Options{}, tpl).Bundle)
		l := n.get(ref, cache.Options{Log: logging.New(func(format string, args ...any) { log += fmt.Sprintf(format, args...) })}, tpl)
		if l.Cached || !strings.Contains(log, "dropping the cached copy") {
			t.Errorf("%s: %+v, with log %q", name, l, log)
		}
	}
}

func TestKeysHoldCachedOrNot(t *testing.T) {
	ours, theirs := fatal.Must(sign.GenerateKey()), fatal.Must(sign.GenerateKey())
	trusting := cache.Options{Keys: sign.Keys{ours.Public()}}
	tpl := snapshottest.New(t, snapshottest.Options{})
	requireRefusal := func(n *node, ref registry.Ref, opts cache.Options) {
		t.Helper()
		if err := n.failure(ref, opts); !errors.Is(err, sign.ErrUntrusted) {
			t.Errorf("got %v", err)
		}
	}

	n, ref := newNode(t), dirRef(t, "test:latest")
	publish(t, ref, tpl, theirs)
	requireRefusal(n, ref, trusting)
	if len(fatal.Must(n.List())) > 0 {
		t.Error("an untrusted template left an entry")
	}
	n.get(ref, cache.Options{}, tpl)
	requireRefusal(n, ref, trusting)
	requireRefusal(n, ref.WithDigest(tpl.Digest), trusting)

	publish(t, ref, tpl, ours)
	if l := n.get(ref, trusting, tpl); !l.Cached {
		t.Error("a signature made it download again")
	}
	fatal.Check(os.RemoveAll(storeDir(ref)))
	n.get(ref, trusting, tpl)
	requireRefusal(n, ref, cache.Options{Keys: sign.Keys{fatal.Must(sign.GenerateKey()).Public()}})
	requireRefusal(n, dirRef(t, "renamed:latest").WithDigest(tpl.Digest), trusting)
}

func TestSignedTemplateTakesNothingFromAnUnsignedOne(t *testing.T) {
	key, n, ref := fatal.Must(sign.GenerateKey()), newNode(t), dirRef(t, "test:latest")
	old := snapshottest.New(t, snapshottest.Options{})
	next := snapshottest.New(t, snapshottest.Options{Seed: 1, Base: old})
	publish(t, ref, old)
	n.get(ref, cache.Options{}, old)
	publish(t, ref, next, key)
	if l := n.get(ref, cache.Options{Keys: sign.Keys{key.Public()}}, next); l.Downloaded < next.Stats.Rootfs {
		t.Errorf("downloaded only %d bytes", l.Downloaded)
	}
}

func TestVariantIsChosenOrRefusedBeforeAnyBlob(t *testing.T) {
	variant := func(vendor string, seed uint64) *snapshottest.Template {
		cpu := snapshotfmt.CPU{Vendor: vendor, Model: "1/1"}
		platform := snapshotfmt.Platform{Arch: "amd64", VMM: "firecracker", SnapshotVersion: "10.0.0", HostCPU: cpu, GuestCPU: cpu}
		return snapshottest.New(t, snapshottest.Options{Pages: 16, Seed: seed, Platform: platform})
	}
	refusal := errors.New("another vendor")
	only := func(vendor string) cache.Options {
		return cache.Options{Accept: func(p snapshotfmt.Platform) error {
			if p.HostCPU.Vendor != vendor {
				return fmt.Errorf("%w: %s", refusal, p.HostCPU.Vendor)
			}
			return nil
		}}
	}
	intel, amd := variant("GenuineIntel", 0), variant("AuthenticAMD", 1)
	ref, proxy := served(t, intel)
	publish(t, ref, amd)
	proxy.Traffic()

	n := newNode(t)
	err := n.failure(ref, only("Other"))
	if !errors.Is(err, refusal) || !strings.Contains(err.Error(), "GenuineIntel") || !strings.Contains(err.Error(), "AuthenticAMD") {
		t.Errorf("got %v", err)
	}
	if log := strings.Join(proxy.Traffic().Log, " "); strings.Contains(log, "/blobs/") {
		t.Errorf("it read blobs: %s", log)
	}
	anything := only("Other")
	anything.AnyPlatform = true
	n.get(ref, anything, amd)
	// The tag is cached now, for a variant that does not suit.
	n.get(ref, only("GenuineIntel"), intel)
	anything.Refresh = true
	n.get(ref, anything, amd)
	n.get(ref, cache.Options{Offline: true}, intel)
}
