package cache_test

import (
	"bufio"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// upgrade is a host that has one version of a tag, whose store has another.
type upgrade struct {
	*node
	old, next *snapshottest.Template
	ref       registry.Ref
	proxy     *testserver.ProxyServer
}

func newUpgrade(t *testing.T, dir string) *upgrade {
	u := &upgrade{
		node: nodeIn(t, dir),
		old:  snapshottest.New(t, snapshottest.Options{Pages: 64}),
		next: snapshottest.New(t, snapshottest.Options{Pages: 1024, Seed: 1, ImageSeed: 1}),
	}
	u.ref, u.proxy = served(t, u.old)
	u.get(u.ref, cache.Options{}, u.old)
	publish(t, u.ref, u.next)
	return u
}

// requireRecovery checks that nothing was lost, and that a retry does not
// download again at least the given bytes.
func (u *upgrade) requireRecovery(arrived int64) {
	u.t.Helper()
	u.proxy.SetFaults(nil)
	u.get(u.ref, cache.Options{Offline: true}, u.old)
	if err := u.failure(u.ref.WithDigest(u.next.Digest), cache.Options{Offline: true}); !errors.Is(err, cache.ErrNotCached) {
		u.t.Errorf("the half-pulled template: %v", err)
	}
	u.proxy.AwaitIdle()
	u.proxy.Traffic()
	u.get(u.ref, cache.Options{Refresh: true}, u.next)
	if got := u.proxy.Traffic().BytesDown; got > u.next.Stats.Total-arrived {
		u.t.Errorf("the retry downloaded %d of %d bytes, though %d had arrived", got, u.next.Stats.Total, arrived)
	}
}

func TestKillInMidPull(t *testing.T) {
	dir := t.TempDir()
	u := newUpgrade(t, dir)
	u.proxy.SetFaults(onLargestPack(u.next, testserver.StallBody))
	puller := reexec.Command(pullerName, dir, u.ref.String())
	progress := bufio.NewScanner(fatal.Must(puller.StdoutPipe()))
	fatal.Check(puller.Start())
	var arrived int64
	for arrived < 3<<20 && progress.Scan() {
		arrived = fatal.Must(strconv.ParseInt(progress.Text(), 10, 64))
	}
	fatal.Check(puller.Process.Kill())
	if puller.Wait() == nil || arrived < 3<<20 {
		t.Fatalf("the puller ended by itself after %d bytes", arrived)
	}
	u.requireRecovery(arrived)
}

func TestCredentialsThatExpireInMidPull(t *testing.T) {
	u := newUpgrade(t, t.TempDir())
	deny := onLargestPack(u.next, testserver.Deny)
	u.proxy.SetFaults(func(r *http.Request) testserver.Fault {
		fault := deny(r)
		if fault != testserver.None {
			time.Sleep(200 * time.Millisecond) // for the other packs to be asked for
		}
		return fault
	})
	var arrived int64
	err := u.failure(u.ref, cache.Options{Refresh: true, Progress: func(done, _ int64) { arrived = done }})
	if !errors.Is(err, registry.ErrDenied) || arrived == 0 {
		t.Errorf("got %v after %d bytes", err, arrived)
	}
	u.requireRecovery(arrived)
}

func TestFullDiskInMidPull(t *testing.T) {
	dir := smallDisk(t, "12m")
	u, ballast := newUpgrade(t, dir), filepath.Join(dir, "ballast")
	var arrived int64
	err := u.failure(u.ref, cache.Options{Refresh: true, Progress: func(done, _ int64) {
		arrived = done
		fillUp(ballast)
	}})
	if !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), "sbxpull gc") || arrived == 0 {
		t.Errorf("got %v after %d bytes", err, arrived)
	}
	u.get(u.ref, cache.Options{}, u.old) // with the disk still full
	fatal.Check(os.Remove(ballast))
	u.requireRecovery(arrived)
}

func TestWrongBytesFromTheStore(t *testing.T) {
	u := newUpgrade(t, t.TempDir())
	u.proxy.SetFaults(onLargestPack(u.next, testserver.Alter))
	var arrived int64
	err := u.failure(u.ref, cache.Options{Refresh: true, Progress: func(done, _ int64) { arrived = max(arrived, done) }})
	if !errors.Is(err, snapshotfmt.ErrCorrupt) {
		t.Errorf("got %v", err)
	}
	u.requireRecovery(arrived)
}

func TestMirrorServesAndABadOneIsPassedOver(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{})
	ref, origin := served(t, tpl)
	mirrorRef, mirror := served(t, tpl)
	withMirror := func(c *config.Config) {
		c.Mirrors = []registry.Mirror{{Location: strings.TrimSuffix(mirrorRef.Repository(), "/test")}}
	}
	newNode(t, withMirror).get(ref, cache.Options{}, tpl)
	if got := origin.Traffic().BytesDown; got > tpl.Stats.Total/20 {
		t.Errorf("the origin sent %d bytes", got)
	}
	mirror.SetFaults(func(r *http.Request) testserver.Fault {
		if strings.Contains(r.URL.Path, "/blobs/") {
			return testserver.Alter
		}
		return testserver.None
	})
	newNode(t, withMirror).get(ref, cache.Options{}, tpl)
}

func TestPullsFromS3AndThroughExpiringTokens(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{})
	s3 := fatal.Must(registry.ParseRef(testserver.S3(t).Ref("test:latest")))
	publish(t, s3, tpl)
	newNode(t).get(s3, cache.Options{}, tpl)

	ref, proxy := served(t, tpl, testserver.RegistryOptions{TokenLife: time.Second})
	isBlob := func(r *http.Request) bool { return strings.Contains(r.URL.Path, "/blobs/") }
	faults := testserver.Sequence(isBlob, testserver.Throttle, testserver.Truncate, testserver.Reset, testserver.IgnoreRange)
	proxy.SetFaults(func(r *http.Request) testserver.Fault {
		fault := faults(r)
		if fault == testserver.Truncate {
			time.Sleep(1100 * time.Millisecond)
		}
		return fault
	})
	newNode(t).get(ref, cache.Options{}, tpl)
}
