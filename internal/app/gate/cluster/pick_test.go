package cluster_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// member serves "base", whose guests have 1 GiB.
func member(name string, freeGiB int64, idle int) cluster.Member {
	return cluster.Member{
		Name: name, Room: cluster.Room{Memory: freeGiB * units.GiB},
		Profile:   platform.Profile{Arch: "amd64", VMMs: []vmm.Info{{Name: "qemu", SnapshotVersion: "7.2"}}},
		Templates: map[string]cluster.Report{"base": {Version: "v1", Memory: units.GiB, Idle: idle}},
	}
}

func view(t *testing.T, f *clustertest.Fake, all ...cluster.Member) *cluster.Members {
	for _, m := range all {
		put(f.Members, m.Name, m)
	}
	return fatal.Must(cluster.WatchMembers(t.Context(), f.Cluster))
}

func assertPicks(t *testing.T, members *cluster.Members, need cluster.Need, want ...string) {
	t.Helper()
	var got []string
	for range want {
		if m, err := members.Pick(need); errors.Is(err, cluster.ErrNoNode) {
			got = append(got, "none")
		} else {
			got = append(got, m.Name)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("for %+v, picked %v, want %v", need, got, want)
	}
}

var base = cluster.Need{Template: "base"}

func TestPickTakesAWarmPoolAndThenFreeMemory(t *testing.T) {
	f := clustertest.Memory()
	roomy := member("roomy", 8, 0)
	roomy.Room.Memory++
	members := view(t, f, member("warm", 4, 2), roomy, member("half", 7, 0))
	calls := f.Calls()
	f.SetDown(true)
	assertPicks(t, members, base, "warm", "warm", "roomy", "roomy", "half", "roomy")
	if f.Calls() != calls {
		t.Error("a pick called the API server")
	}
	f.SetDown(false)
	put(f.Members, "warm", member("warm", 2, 1))
	assertPicks(t, members, base, "warm", "half")
}

func TestPickTakesOnlyNodesThatFit(t *testing.T) {
	draining, arm, failed := member("draining", 90, 9), member("arm", 80, 0), member("failed", 70, 0)
	draining.Draining, arm.Profile.Arch, arm.Templates = true, "arm64", nil
	failed.Templates = map[string]cluster.Report{"base": {Failed: "v1"}, "unsigned": {Failed: "v1"}}
	members := view(t, clustertest.Memory(), draining, arm, failed, member("small", 9, 0))
	made := func(arch string) *snapshotfmt.Platform {
		return &snapshotfmt.Platform{Arch: arch, VMM: "qemu", SnapshotVersion: "7.2", Emulated: true}
	}
	assertPicks(t, members, base, "small")
	assertPicks(t, members, cluster.Need{}, "arm")
	assertPicks(t, members, cluster.Need{Platform: made("amd64")}, "failed")
	assertPicks(t, members, cluster.Need{Platform: made("amd64"), Exclude: []string{"failed"}}, "small")
	assertPicks(t, members, cluster.Need{Platform: made("riscv64")}, "none")
	assertPicks(t, members, cluster.Need{Template: "base", Exclude: []string{"small"}}, "none")
	assertPicks(t, members, cluster.Need{Template: "unsigned"}, "none")
	if !members.Knows("unsigned") || members.Knows("other") {
		t.Error("a template that no node serves is not told from one that does not exist")
	}
}

func TestTheOneNodeThatFitsIsFoundAmongMany(t *testing.T) {
	var all []cluster.Member
	for i := range 300 {
		all = append(all, member(fmt.Sprint("node-", i), 8, 0))
	}
	all[100].Profile.Arch = "arm64"
	need := cluster.Need{Platform: &snapshotfmt.Platform{Arch: "arm64", VMM: "qemu", SnapshotVersion: "7.2", Emulated: true}}
	assertPicks(t, view(t, clustertest.Memory(), all...), need, slices.Repeat([]string{"node-100"}, 20)...)
}

func TestNodesThatSeemFullOrLostComeLast(t *testing.T) {
	bubble(t, func(t *testing.T, f *clustertest.Fake) {
		full := member("full", 50, 0)
		full.Room.Full = true
		members := view(t, f, member("big", 90, 9), member("small", 9, 0), full)
		members.Suspect("big")
		assertPicks(t, members, base, "small")
		assertPicks(t, members, cluster.Need{Template: "base", Exclude: []string{"small"}}, "full")
		assertPicks(t, members, cluster.Need{Template: "base", Exclude: []string{"small", "full"}}, "big")

		time.Sleep(time.Hour) // as with no API server
		assertPicks(t, members, base, "big")
		put(f.Members, "small", member("small", 9, 0))
		assertPicks(t, members, base, "big")
		for range 3 {
			time.Sleep(cluster.RenewInterval)
			put(f.Members, "small", member("small", 9, 0))
		}
		assertPicks(t, members, base, "small")
		if !members.Silent("big") || members.Silent("small") {
			t.Error("the wrong node is silent")
		}
	})
}

func TestUsesAreSummedOverNodes(t *testing.T) {
	f := clustertest.Memory()
	using := func(name string, running int) cluster.Member {
		return cluster.Member{Name: name, Uses: map[string]cluster.Use{"t": {Running: running, Memory: int64(running) * 10}}}
	}
	members := view(t, f, using("a", 1), using("b", 2), using("c", 4))
	put(f.Members, "a", using("a", 8))
	fatal.Must(0, f.Members.Delete(t.Context(), "b", fatal.Must(f.Members.Read(t.Context(), "b")).Revision))
	if got := members.Use("t"); got != (cluster.Use{Running: 12, Memory: 120}) {
		t.Errorf("%+v", got)
	}
	if m, ok := members.ByTag(cluster.Tag("c")); !ok || m.Name != "c" || len(members.All()) != 2 || len(cluster.Tag("c")) != cluster.TagLength {
		t.Errorf("found %+v among %d", m, len(members.All()))
	}
}
