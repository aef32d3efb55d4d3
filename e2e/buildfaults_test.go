package e2e

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func TestBuildFaults(t *testing.T) {
	skipInLab(t, "the faults do not depend on the VMM")
	t.Parallel()
	// A stall costs a build twenty seconds, so those are left to the soak.
	isStall := func(f testserver.Fault) bool { return f == testserver.Stall || f == testserver.StallBody }
	buildUnderFaults(t, storetest.OCI, 2, slices.DeleteFunc(testserver.Weather(), isStall))
}

// buildUnderFaults is the fault campaign for whole builds. It takes turns at a
// full disk and kill -9, both at seeded points, with a bad network throughout.
// It returns how many builds were stopped.
func buildUnderFaults(t *testing.T, kind string, schedules int, faults []testserver.Fault) (stopped int) {
	disk, n := storetest.NewDisk(t, 1<<30), newNode(t)
	var err error
	n.home = disk.Dir
	n.dirs, err = home.Find(n.home)
	fatal.If(t, err)
	ref, store, proxy := faultyStore(n, kind)
	args := buildArgs(smallRecipe(t, busyboxImage(t), "check: true", nil), "--push", ref, "--no-cache")

	began := time.Now()
	n.ok("sbxbuild", args...)
	took, random := time.Since(began), rand.New(rand.NewPCG(1, uint64(len(kind))))
	for i := range schedules {
		before := storetest.RequireWhole(t, store)["latest"]
		if proxy != nil {
			proxy.SetFaults(testserver.Seeded(random.Uint64(), 0.1, faults...))
		}
		var r result
		if i%2 == 0 && disk.Small {
			empty := disk.Fill(t, random.Int64N(1<<(20+random.IntN(8))))
			r = n.try("sbxbuild", args...)
			empty()
			n.assertNoBuilds()
		} else {
			cmd := n.command("sbxbuild", args...)
			fatal.If(t, cmd.Start())
			timer := time.AfterFunc(time.Duration(random.Int64N(int64(took))), func() { _ = cmd.Process.Kill() })
			_ = cmd.Wait() // it may be killed, or finish first
			timer.Stop()
			r.code = cmd.ProcessState.ExitCode()
		}
		t.Logf("schedule %d: status %d\n%s", i, r.code, r.stderr[max(0, len(r.stderr)-400):])
		if after := storetest.RequireWhole(t, store)["latest"]; r.code > 0 && after != before || r.code == 0 && after == before {
			t.Fatalf("the build ended with status %d, and the tag went from %s to %s", r.code, before, after)
		}
		storetest.RequireWhole(t, storetest.Open(t, "demo", registry.Options{LocalDir: n.dirs.Store()}))
		if r.code == 0 {
			continue
		}
		// The network stays bad for the retry, but for S3's keys, which nothing here renews.
		if stopped++; proxy != nil {
			lasting := func(f testserver.Fault) bool { return f == testserver.Expire && kind == storetest.S3 }
			proxy.SetFaults(testserver.Seeded(random.Uint64(), 0.1, slices.DeleteFunc(slices.Clone(faults), lasting)...))
		}
		n.ok("sbxbuild", args...)
		n.assertNoBuilds()
	}
	if proxy != nil {
		proxy.SetFaults(nil)
	}
	n.ok("sbxbuild", "verify", ref, "--clones", "2")
	return stopped
}

// faultyStore returns a store as the node names it, and as it is. A directory is
// on the node's own disk, and has no proxy.
func faultyStore(n *node, kind string) (ref string, direct registry.Store, proxy *testserver.ProxyServer) {
	t, site := n.t, storetest.Site{Kind: kind}
	switch kind {
	case storetest.Dir:
		ref = "file://" + n.home + "/pushed/demo:latest"
		return ref, storetest.Open(t, ref, registry.Options{}), nil
	case storetest.S3:
		site.URL = testserver.S3(t).URL
	case storetest.OCI:
		site.URL = testserver.Registry(t, testserver.RegistryOptions{TokenLife: time.Minute, RedirectLife: time.Minute}).URL
	}
	place := site.NewPlace(t)
	place.Proxy.FollowRedirects(t)
	n.env = testserver.S3Env(place.Proxy.URL)
	return place.Ref("demo:latest"), place.Direct(t, "demo"), place.Proxy
}
