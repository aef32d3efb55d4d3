package e2e

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/home"
	"github.com/sbxkit/sbxkit/internal/storetest"
	"github.com/sbxkit/sbxkit/internal/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func TestBuildFaults(t *testing.T) {
	skipInLab(t, "the faults do not depend on the VMM")
	t.Parallel()
	buildUnderFaults(t, 2)
}

// buildUnderFaults is the fault campaign for whole builds. It takes turns at a
// full disk and kill -9, both at seeded points, with a bad network throughout.
func buildUnderFaults(t *testing.T, schedules int) {
	disk, n := storetest.NewDisk(t, 1<<30), newNode(t)
	var err error
	n.home = disk.Dir
	n.dirs, err = home.Find(n.home)
	storetest.Check(t, err)
	place := storetest.Site{Kind: storetest.OCI, URL: testserver.Registry(t).URL}.NewPlace(t)
	place.Proxy.SetFaults(testserver.Seeded(1, 0.1,
		testserver.Reset, testserver.LostReply, testserver.Throttle, testserver.Unavailable, testserver.Truncate))
	ref, store := place.Ref("demo:latest"), place.Direct(t, "demo")
	args := buildArgs(smallRecipe(t, busyboxImage(t), "check: true", nil), "--push", ref, "--no-cache")

	began := time.Now()
	n.ok("sbxbuild", args...)
	took, random := time.Since(began), rand.New(rand.NewPCG(1, 1))
	for i := range schedules {
		before := storetest.RequireWhole(t, store)["latest"]
		var r result
		if i%2 == 0 && disk.Small {
			empty := disk.Fill(t, random.Int64N(1<<(20+random.IntN(8))))
			r = n.try("sbxbuild", args...)
			empty()
			n.assertNoBuilds()
		} else {
			cmd := n.command("sbxbuild", args...)
			storetest.Check(t, cmd.Start())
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
	}
	n.ok("sbxbuild", args...)
	n.assertNoBuilds()
	n.ok("sbxbuild", "verify", ref, "--clones", "2")
}
