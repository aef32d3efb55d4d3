package cache_test

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/registry"
)

func smallDisk(t *testing.T, size string) string {
	dir := t.TempDir()
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size); err != nil {
		t.Skipf("a small filesystem takes root: %v", err)
	}
	t.Cleanup(func() { fatal.Check(syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}

// large publishes a template that shares nothing with others, and takes 7 MiB.
func large(t *testing.T, seed uint64) (registry.Ref, *snapshottest.Template) {
	ref, tpl := dirRef(t, "test:latest"), snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: seed, ImageSeed: seed})
	publish(t, ref, tpl)
	return ref, tpl
}

// follow runs the gc that an error advises.
func (n *node) follow(err error) {
	n.t.Helper()
	advice := regexp.MustCompile(`sbxpull gc --(all|max-size (\w+))`).FindStringSubmatch(err.Error())
	if advice == nil || !errors.Is(err, syscall.ENOSPC) {
		n.t.Fatalf("no advice in: %v", err)
	}
	opts := cache.GCOptions{All: advice[1] == "all"}
	if !opts.All {
		opts.MaxSize = fatal.Must(units.ParseSize(advice[2]))
	}
	fatal.Must(n.GC(opts))
}

func TestPullThatCannotFitIsRefusedFirstAndTheAdviceWorks(t *testing.T) {
	n := nodeIn(t, smallDisk(t, "20m"))
	firstRef, first := large(t, 1)
	secondRef, second := large(t, 2)
	thirdRef, third := large(t, 3)
	running := []*cache.Lease{n.lease(firstRef, cache.Options{}), n.lease(secondRef, cache.Options{})}
	for _, opts := range []cache.Options{{}, {Lazy: true}} {
		opts.Progress = func(int64, int64) { t.Error("it downloaded") }
		err := n.failure(thirdRef, opts)
		if !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), n.dirs.Cache) || strings.Contains(err.Error(), "sbxpull gc") {
			t.Errorf("with all in use: %v", err)
		}
		if infos := fatal.Must(n.List()); len(infos) != 2 {
			t.Errorf("the refusal left %+v", infos)
		}
	}
	for _, lease := range running {
		lease.Close()
	}
	n.follow(n.failure(thirdRef, cache.Options{}))
	n.get(thirdRef, cache.Options{}, third)
	n.requireKept([]*snapshottest.Template{first, second, third}, "12")
}

func TestPullsThatFitOnlyOneAtATime(t *testing.T) {
	n := nodeIn(t, smallDisk(t, "14m"))
	firstRef, first := large(t, 1)
	secondRef, _ := large(t, 2)
	var refusal error
	n.get(firstRef, cache.Options{Progress: func(int64, int64) {
		if refusal == nil {
			_, refusal = n.Acquire(t.Context(), secondRef, cache.Options{Progress: func(int64, int64) { t.Error("both downloaded") }})
		}
	}}, first)
	if !errors.Is(refusal, syscall.ENOSPC) {
		t.Errorf("got %v", refusal)
	}
}

func TestGCTakesAnUnfinishedPullFromAFullDisk(t *testing.T) {
	dir := smallDisk(t, "12m")
	n := nodeIn(t, dir)
	ref, _ := large(t, 1)
	err := n.failure(ref, cache.Options{Progress: func(int64, int64) { fillUp(filepath.Join(dir, "ballast")) }})
	if removed := fatal.Must(n.GC(cache.GCOptions{})).Removed; !errors.Is(err, syscall.ENOSPC) || len(removed) != 1 {
		t.Errorf("after %v, gc removed %+v", err, removed)
	}
}

// fillUp takes what is left of a small disk.
func fillUp(path string) {
	f := fatal.Must(os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer f.Close()
	_, _ = f.Write(make([]byte, 16<<20)) // it is meant to fail
}
