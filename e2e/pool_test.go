package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func TestLazyPoolMembersEndOneByOne(t *testing.T) {
	n := lazyNode(t)
	ref, proxy := n.serveColdData()
	d := n.serve(ref, 2, "--lazy", "--interval", "1h")
	assertEqual(t, "the pool is lazy", d.pool().Lazy, true)
	first, second := d.claim(ref, host.StartOptions{}), d.claim(ref, host.StartOptions{})
	fatal.If(t, second.Stop(t.Context()))
	d.waitFull()
	assertContains(t, shell(t, first, readColdData), "OK")
	assertEqual(t, "failures", d.pool().Failures, 0)

	eventually(t, "the template is whole", func() bool { return n.cachedTemplate().Whole })
	proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Deny })
	assertContains(t, shell(t, d.claim(ref, host.StartOptions{}), readColdData), "OK")
}

func TestPoolLeavesDamagedFiles(t *testing.T) {
	t.Parallel()
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	pool := must1(n.host().NewPool(ref, host.PoolOptions{Size: 1}))(t)
	defer pool.Close()
	fatal.If(t, errors.Join(pool.Refresh(ctx), pool.Wait(ctx)))
	damaged := strings.TrimSpace(n.ok("sbxpull", "ps", "-aq").stdout)

	state := must1(filepath.Glob(n.dirs.Templates() + "/*/entries/*/vmstate"))(t)
	fatal.If(t, os.WriteFile(state[0], []byte("rot"), 0o600))
	assertEqual(t, "cache verify", n.try("sbxpull", "cache", "verify").code, 1)
	fatal.If(t, errors.Join(pool.Refresh(ctx), pool.Wait(ctx)))
	s := must1(pool.Claim(ctx, host.StartOptions{}))(t)
	assertEqual(t, "the claim got the sandbox of the damaged files", s.ID() == damaged, false)
	assertEqual(t, "it works", n.sh(s.ID(), "cat /tmp/warmed"), "warm")
}

func TestPoolLabelsATagThatItCouldNotRefresh(t *testing.T) {
	skipInLab(t, "the label does not depend on the VMM")
	t.Parallel()
	n, store, ctx := newNode(t), t.TempDir(), t.Context()
	ref := "file://" + store + "/pooled:latest"
	n.ok("sbxbuild", "copy", busybox.ref(t), ref)
	pool := must1(n.host().NewPool(ref, host.PoolOptions{Size: 1}))(t)
	defer pool.Close()
	labelled := func() bool {
		fatal.If(t, pool.Wait(ctx))
		return must1(pool.Claim(ctx, host.StartOptions{}))(t).Info().CachedTag
	}
	fatal.If(t, pool.Refresh(ctx))
	assertEqual(t, "with the store up", labelled(), false)

	fatal.If(t, os.RemoveAll(store))
	assertIs(t, pool.Refresh(ctx), registry.ErrNotFound)
	assertEqual(t, "with the store gone", labelled(), true)
	pool.Resize(0)
	assertEqual(t, "on a miss", labelled(), true)
}

func TestPoolInTheCallersProcess(t *testing.T) {
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	pool := must1(n.host().NewPool(ref, host.PoolOptions{Size: 1}))(t)
	defer pool.Close()
	fatal.If(t, errors.Join(pool.Refresh(ctx), pool.Wait(ctx)))
	_, err := pool.Claim(ctx, host.StartOptions{Allow: []string{"not a host"}})
	assertIs(t, err, host.ErrInvalidOption)
	_, err = pool.ClaimWarm(ctx, "sha256:other", host.StartOptions{})
	assertIs(t, err, host.ErrNotWarm)
	assertEqual(t, "waiting after refused claims", pool.Status().Idle, 1)

	s := must1(pool.Claim(ctx, host.StartOptions{}))(t)
	pool.Close()
	assertEqual(t, "hits", pool.Status().Hits, 1)
	assertEqual(t, "after the pool has closed", n.sh(s.ID(), "hostname"), s.ID())
	fatal.If(t, s.Stop(ctx))
	n.assertNoSandboxes()
}

func TestAGuestTouchesThePagesThatItIsAskedTo(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	info := n.start(busybox.ref(t))
	sandbox := must1(control.Open(n.dirs, info.ID))(t)
	mapped := func() (kib int) {
		_, rest, _ := strings.Cut(readFile(t, fmt.Sprintf("/proc/%d/smaps_rollup", info.VMMPID)), "\nRss:")
		must1(fmt.Sscan(rest, &kib))(t)
		return kib
	}
	before := mapped()
	fatal.If(t, sandbox.Guest().Touch(t.Context(), []sparse.Range{{Offset: 96 << 20, Length: 24 << 20}}))
	if grown := mapped() - before; grown < 16<<10 {
		t.Errorf("its VMM maps %d KiB more, after a touch of 24 MiB", grown)
	}
}

func TestAWaitingSandboxHasAnsweredItsReadyURL(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs a boot, and does not depend on the VMM")
	n, ctx := newNode(t), t.Context()
	n.build(writeTree(t, map[string]string{"template.yaml": "from: " + busyboxImage(t) + `
name: logged
memory: 192MiB
disk: 32MiB
start: httpd -fvv -p 8080 -h /srv 2>>/tmp/requests
ready: http://localhost:8080/
warmup: ": >/tmp/requests"
`}))
	pool := must1(n.host().NewPool("logged", host.PoolOptions{Size: 1}))(t)
	defer pool.Close()
	fatal.If(t, errors.Join(pool.Refresh(ctx), pool.Wait(ctx)))
	const count = "grep -c url: /tmp/requests || true"
	assertEqual(t, "requests before a claim", n.sh(must1(pool.Claim(ctx, host.StartOptions{}))(t).ID(), count), "3")
	assertEqual(t, "before a direct start", n.sh(n.start("logged").ID, count), "0")
}
