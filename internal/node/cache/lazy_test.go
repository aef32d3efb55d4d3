package cache_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

var noFill = cache.Options{Lazy: true, NoFill: true}

// lazyNode fails the test unless its servers end, and leave no mount.
func lazyNode(t *testing.T, configure ...func(*config.Config)) *node {
	if err := lazyfs.Available(); err != nil {
		t.Skip(err)
	}
	n := newNode(t, configure...)
	t.Cleanup(func() {
		eventually(t, "the server to end", func() bool {
			infos := fatal.Must(n.List())
			return !n.mounted() && (len(infos) == 0 || !infos[len(infos)-1].InUse)
		})
	})
	return n
}

func (n *node) mounted() bool {
	return bytes.Contains(fatal.Must(os.ReadFile("/proc/self/mountinfo")), []byte(n.dirs.Cache))
}

func readPage(path string, page int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	buf := make([]byte, pageSize)
	_, err = f.ReadAt(buf, page*pageSize)
	return buf, err
}

func requirePage(t *testing.T, lease *cache.Lease, tpl *snapshottest.Template, name string, page int64) {
	t.Helper()
	if got, err := readPage(lease.Bundle.Path(name), page); err != nil || !bytes.Equal(got, fatal.Must(readPage(tpl.Bundle.Path(name), page))) {
		t.Errorf("page %d of %s is wrong, or %v", page, name, err)
	}
}

func TestLazyStartReadsLittleAndServesTheRest(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	ref, proxy := served(t, tpl)
	n := lazyNode(t)
	first := n.lease(ref, noFill)
	prefetch.Hot(first.Bundle, first.HotFile)
	for _, e := range tpl.Hot {
		requirePage(t, first, tpl, e.File, e.Page)
	}
	requirePage(t, first, tpl, snapshotfmt.FileScratch, 1)
	if got := proxy.Traffic(); !first.Lazy || got.Requests > 6 || got.BytesDown > tpl.Stats.HotBytes+20<<10 {
		t.Errorf("a cold start took %+v, for a hot set of %d bytes", got, tpl.Stats.HotBytes)
	}

	second := n.lease(ref, noFill)
	first.Close()
	if got := proxy.Traffic(); got.Requests > 0 || second.Bundle.Memory != first.Bundle.Memory {
		t.Errorf("a second clone took %+v, and has %s", got, second.Bundle.Memory)
	}
	requirePage(t, second, tpl, snapshotfmt.FileRootfs, 900)
	if got := proxy.Traffic(); got.Requests != 1 || n.has(tpl) {
		t.Errorf("a miss took %+v", got)
	}

	// An ordinary pull joins in, and the clone then needs the store no more.
	if l := n.get(ref, cache.Options{}, tpl); l.Lazy || l.Downloaded > tpl.Stats.Total-tpl.Stats.HotBytes {
		t.Errorf("the pull: %+v", l)
	}
	proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Deny })
	snapshottest.RequireSameFiles(t, &second.Bundle, tpl.Bundle)
}

func TestFillMakesTheTemplateWhole(t *testing.T) {
	old := snapshottest.New(t, snapshottest.Options{})
	next := snapshottest.New(t, snapshottest.Options{Seed: 1, Base: old})
	n, ref := lazyNode(t), dirRef(t, "test:latest")
	for _, tpl := range []*snapshottest.Template{old, next} {
		publish(t, ref, tpl)
		lease := n.lease(ref, cache.Options{Lazy: true, Refresh: true})
		requirePage(t, lease, tpl, snapshotfmt.FileMemory, 150)
		if tpl == next {
			lease.Close() // the fill goes on
		}
		eventually(t, "the fill", func() bool { return n.has(tpl) })
		if l := n.get(ref, cache.Options{Lazy: true}, tpl); l.Lazy || !l.Cached {
			t.Errorf("once whole: %+v", l)
		}
		lease.Close()
	}
}

func TestStoreFailureIsReportedAndNeverReadsAsZeros(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	ref, proxy := served(t, tpl)
	for fault, want := range map[testserver.Fault]string{testserver.Stall: "lazy_timeout", testserver.Alter: "corrupt template"} {
		n := lazyNode(t, func(c *config.Config) {
			if fault == testserver.Stall {
				c.LazyTimeout = 3 * time.Second
			}
		})
		proxy.SetFaults(onLargestPack(tpl, fault))
		lease, reason := n.lease(ref, noFill), make(chan string)
		go func() {
			text, _ := io.ReadAll(lease.Watch)
			lease.Watch.Close()
			reason <- string(text)
		}()
		if _, err := readPage(lease.Bundle.Rootfs, 1023); err == nil {
			t.Errorf("%s: the read succeeded", fault)
		}
		if got := <-reason; !strings.Contains(got, want) {
			t.Errorf("%s: the reason is %q", fault, got)
		}
		proxy.SetFaults(nil)
		eventually(t, "the server to end", func() bool { return !n.mounted() })
		requirePage(t, n.lease(ref, noFill), tpl, snapshotfmt.FileRootfs, 1023)
	}
}

func TestOneDeadConnectionStopsNoSandbox(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{})
	ref, proxy := served(t, tpl)
	lease := lazyNode(t, func(c *config.Config) { c.LazyTimeout = 8 * time.Second }).lease(ref, noFill)
	requirePage(t, lease, tpl, snapshotfmt.FileRootfs, tpl.Hot[1].Page)
	proxy.SetFaults(testserver.Sequence(nil, testserver.Stall))
	requirePage(t, lease, tpl, snapshotfmt.FileRootfs, 255)
}

func TestLazyStartPassesOnTheKindOfFailure(t *testing.T) {
	n, ref, tpl := lazyNode(t), dirRef(t, "test:latest"), snapshottest.New(t, snapshottest.Options{})
	publish(t, ref, tpl)
	fatal.Check(os.Remove(filepath.Join(storeDir(ref), "blobs", "sha256", tpl.Open(t).Manifest.Layers[1].Digest.Encoded())))
	if err := n.failure(ref, noFill); !errors.Is(err, registry.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

func TestKilledServerIsNoticedAndReplaced(t *testing.T) {
	n, ref, tpl := lazyNode(t), dirRef(t, "test:latest"), snapshottest.New(t, snapshottest.Options{})
	publish(t, ref, tpl)
	for range 2 {
		lease := n.lease(ref, noFill)
		requirePage(t, lease, tpl, snapshotfmt.FileMemory, 3)
		fatal.Check(syscall.Kill(n.server(t), syscall.SIGKILL))
		if text := fatal.Must(io.ReadAll(lease.Watch)); len(text) > 0 {
			t.Errorf("the watch gave %q", text)
		}
		if _, err := readPage(lease.Bundle.Rootfs, 200); err == nil {
			t.Error("a read succeeded with no server")
		}
		lease.Close()
	}
	eventually(t, "gc to clear the stale mount", func() bool {
		fatal.Must(n.GC(cache.GCOptions{}))
		return !n.mounted()
	})
}

// server finds the node's server by the lock that it holds. Its arguments would
// also match an earlier test's server that is still ending.
func (n *node) server(t *testing.T) int {
	for _, fd := range fatal.Must(filepath.Glob("/proc/[0-9]*/fd/*")) {
		file, _ := os.Readlink(fd)
		if strings.HasPrefix(file, n.dirs.Cache) && filepath.Base(file) == "lazy.lock" {
			return fatal.Must(strconv.Atoi(strings.Split(fd, "/")[2]))
		}
	}
	t.Fatal("no server is running")
	return 0
}

func TestPrefetchReadsTheHotSetIntoThePageCache(t *testing.T) {
	n, ref, tpl := newNode(t), dirRef(t, "test:latest"), snapshottest.New(t, snapshottest.Options{Pages: 1024})
	publish(t, ref, tpl)
	lease := n.lease(ref, cache.Options{Durable: true})
	memory := fatal.Must(os.Open(lease.Bundle.Memory))
	defer memory.Close()
	pagesCached := func(e snapshotfmt.Extent) int64 {
		var stat unix.Cachestat_t
		span := unix.CachestatRange{Off: uint64(e.Page * pageSize), Len: uint64(e.Count * pageSize)}
		if err := unix.Cachestat(uint(memory.Fd()), &span, &stat, 0); err != nil {
			t.Skipf("cachestat: %v", err)
		}
		return int64(stat.Cache)
	}
	fatal.Check(unix.Fadvise(int(memory.Fd()), 0, 0, unix.FADV_DONTNEED))
	if pagesCached(tpl.Hot[0]) > 0 {
		t.Skip("this filesystem does not drop pages")
	}
	prefetch.Hot(lease.Bundle, lease.HotFile)
	if hot, cold := pagesCached(tpl.Hot[0]), pagesCached(snapshotfmt.Extent{Page: 512, Count: 256}); hot != tpl.Hot[0].Count || cold > 0 {
		t.Errorf("%d hot pages and %d cold ones are cached", hot, cold)
	}
}

func TestLazyStartServesNoPageOfADamagedTemplate(t *testing.T) {
	old := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	next := snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, Base: old})
	for _, name := range []string{snapshotfmt.FileRootfs, snapshotfmt.FileMemory} {
		for _, begun := range []bool{false, true} {
			n, ref := lazyNode(t), dirRef(t, "test:latest")
			publish(t, ref, old)
			scribble(n.get(ref, cache.Options{}, old).Bundle.Path(name), 600*pageSize, true)
			publish(t, ref, next)
			if begun { // by an ordinary pull, which would have hashed the result
				ctx, cancel := context.WithCancel(t.Context())
				if _, err := n.Acquire(ctx, ref, cache.Options{Refresh: true, Progress: func(int64, int64) { cancel() }}); err == nil {
					t.Fatal("the pull ended")
				}
				cancel()
			}
			lease := n.lease(ref, cache.Options{Lazy: true, NoFill: true, Refresh: true})
			requirePage(t, lease, next, name, 600)
			lease.Close()
		}
	}
}

func TestLazyStartBorrowsFromASoundTemplate(t *testing.T) {
	old := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	next := snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, Base: old})
	ref, proxy := served(t, old)
	n := lazyNode(t)
	n.get(ref, cache.Options{}, old)
	publish(t, ref, next)
	proxy.Traffic()
	n.get(ref, cache.Options{Lazy: true, NoFill: true, Refresh: true}, next)
	if got := proxy.Traffic().BytesDown; got > next.Stats.New*11/10 {
		t.Errorf("read %d bytes for a push of %d", got, next.Stats.New)
	}
}

func TestLazyStartResolvesATagAgainWhenItsVersionWasPruned(t *testing.T) {
	old := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	next := snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, ImageSeed: 1})
	n, ref := lazyNode(t), dirRef(t, "test:latest")
	publish(t, ref, old)
	n.lease(ref, noFill).Close()
	eventually(t, "the server to end", func() bool { return !fatal.Must(n.List())[0].InUse })
	publish(t, ref, next)
	fatal.Must(registry.Prune(t.Context(), fatal.Must(registry.Open(t.Context(), ref, registry.Options{})), registry.PruneOptions{}))
	n.get(ref, noFill, next)
	if err := n.failure(ref.WithDigest(old.Digest), noFill); !errors.Is(err, registry.ErrNotFound) {
		t.Errorf("by its digest: %v", err)
	}
}
