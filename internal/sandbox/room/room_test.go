package room

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/vmm"
)

const mib, gib = units.MiB, units.GiB

var (
	guest  = Entry{CPUs: 2, Memory: gib}
	pooled = Entry{CPUs: 2, Memory: gib, Warm: true}
)

// rig is a node on a machine of 23.5 GiB, whose sandboxes are locked directories.
type rig struct {
	Node
	t     testing.TB
	locks sync.Map // by id
	// claimed has the waiting sandboxes that will not give way.
	claimed sync.Map
	yields  atomic.Int32
}

func newRig(t testing.TB, limits sandbox.Limits) *rig {
	dirs, err := home.Find(t.TempDir())
	fatal.If(t, err)
	r := &rig{Node: Node{Dirs: dirs, Limits: limits, root: t.TempDir()}, t: t}
	r.available(23 * gib)
	return r
}

func (r *rig) file(path string, text any) {
	fatal.If(r.t, os.MkdirAll(filepath.Dir(r.root+path), 0o700))
	fatal.If(r.t, os.WriteFile(r.root+path, fmt.Appendln(nil, text), 0o600))
}

func (r *rig) available(bytes int64) {
	r.file("/proc/meminfo", fmt.Sprintf("MemTotal:       24641536 kB\nMemFree:    1 kB\nMemAvailable:   %d kB", bytes>>10))
}

func (r *rig) start(e Entry) (Entry, error) {
	dir, err := state.Create(r.Dirs, e.ID)
	if err != nil {
		return e, err
	}
	r.t.Cleanup(func() { dir.Close() })
	e.ID = filepath.Base(dir.Name())
	r.locks.Store(e.ID, dir)
	if e.Warm {
		err = r.Refill(r.t.Context(), e)
	} else {
		err = r.Admit(r.t.Context(), e, func(id string) {
			if _, claimed := r.claimed.Load(id); !claimed && r.stop(id) {
				r.yields.Add(1)
			}
		})
	}
	if err != nil {
		r.stop(e.ID)
	}
	return e, err
}

func (r *rig) stop(id string) bool {
	Leave(r.Dirs, id)
	return r.kill(id)
}

func (r *rig) kill(id string) bool {
	dir, lived := r.locks.LoadAndDelete(id)
	return lived && dir.(*os.File).Close() == nil
}

// fill starts sandboxes until one is refused for want, or there are most.
func (r *rig) fill(e Entry, most int, want string) (all []Entry) {
	r.t.Helper()
	for len(all) < most {
		started, err := r.start(e)
		if short, ok := errors.AsType[*errkind.NoRoom](err); ok && short.Resource == want {
			break
		}
		fatal.If(r.t, err)
		all = append(all, started)
	}
	return all
}

func (r *rig) room() sandbox.Room {
	room, err := r.Measure(r.t.Context())
	fatal.If(r.t, err)
	return room
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestEachLimitRefusesAndNamesItsKey(t *testing.T) {
	e := Entry{CPUs: 2, Memory: gib, Disk: mib}
	for name, limits := range map[string]sandbox.Limits{
		"sandboxes": {Sandboxes: 3}, "cpus": {CPUs: 7}, "memory": {Memory: 3 * gib / 2, Overcommit: 2}, "disk": {Disk: 3 * mib},
	} {
		r := newRig(t, limits)
		all := r.fill(e, 10, name)
		equal(t, name, len(all), 3)
		if _, err := r.start(e); !errors.Is(err, sandbox.ErrNoRoom) || !strings.Contains(err.Error(), "try again") || !strings.Contains(err.Error(), "limits."+name) {
			t.Errorf("%s: %v", name, err)
		}
		equal(t, name+" fits", r.room().Fits(2, gib), false)
		r.stop(all[0].ID)
		equal(t, name+" fits after a stop", r.room().Fits(2, gib), true)
		equal(t, name+" for two", errors.Is(r.Check(t.Context(), e, 2), sandbox.ErrNoRoom), true)
		equal(t, name+" for more than could ever fit", errors.Is(r.Check(t.Context(), e, 4), sandbox.ErrRefused), true)
		equal(t, name+" after a stop", len(r.fill(e, 10, name)), 1)
	}
}

func TestGuestsOf1GiBOnAMachineOf23(t *testing.T) {
	equal(t, "with no overcommit", len(newRig(t, sandbox.Limits{Overcommit: 1}).fill(guest, 28, "memory")), 22)

	r := newRig(t, sandbox.Limits{})
	all := r.fill(guest, 28, "memory")
	equal(t, "by default", len(all), 28)
	hold := func(private int64) {
		for _, e := range all {
			e.Private, e.Shared, e.Measured = private, 100*mib, true
			fatal.If(t, Report(t.Context(), r.Dirs, e))
		}
		r.available(23*gib - 28*private)
	}
	hold(30 * mib)
	equal(t, "idle", r.room().Memory, sandbox.Resource{Limit: 23040 * mib, Used: 1892 * mib, Free: 21148 * mib})
	hold(818 * mib)
	equal(t, "busy", r.room().Memory, sandbox.Resource{Limit: 23040 * mib, Used: 23004 * mib, Free: 36 * mib})
	if _, err := r.start(guest); !errors.Is(err, sandbox.ErrNoRoom) || !strings.Contains(err.Error(), "give the machine") {
		t.Errorf("one more: %v", err)
	}
}

func TestCgroupsBoundMemory(t *testing.T) {
	const left = (4096 - 4000 + 1000 - 128) * mib
	r := newRig(t, sandbox.Limits{})
	r.file("/proc/self/cgroup", "0::/pod/container")
	r.file("/sys/fs/cgroup/pod/container/memory.max", "max")
	r.file("/sys/fs/cgroup/pod/memory.max", 4*gib)
	r.file("/sys/fs/cgroup/pod/memory.current", 4000*mib)
	r.file("/sys/fs/cgroup/pod/memory.stat", fmt.Sprintf("file 1\ninactive_file %d\nactive_file %d", 900*mib, 100*mib))
	equal(t, "under a pod's limit", r.room().Memory.Limit, left)
	r.available(gib)
	equal(t, "on a machine that has less", r.room().Memory.Limit, 512*mib)
	r.available(23 * gib)
	r.Jail = &vmm.Jail{}
	equal(t, "jailed outside the pod", r.room().Memory.Limit, 23040*mib)
	r.Jail.CgroupParent = "pod"
	equal(t, "jailed inside it", r.room().Memory.Limit, left)

	r = newRig(t, sandbox.Limits{})
	r.file("/proc/self/cgroup", "4:memory:/docker/unseen\n0::/")
	r.file("/sys/fs/cgroup/memory/memory.limit_in_bytes", 4*gib)
	r.file("/sys/fs/cgroup/memory/memory.usage_in_bytes", 4000*mib)
	r.file("/sys/fs/cgroup/memory/memory.stat", fmt.Sprintf("active_file 1\ntotal_inactive_file %d\ntotal_active_file %d", 900*mib, 100*mib))
	equal(t, "with the first version", r.room().Memory.Limit, left)

	r.root = t.TempDir()
	equal(t, "with no figures", r.room().Memory.Free, sandbox.Unlimited)
}

func TestAFullDiskRefuses(t *testing.T) {
	small, r := storetest.NewDisk(t, 16*mib), newRig(t, sandbox.Limits{})
	if !small.Small {
		t.Skip("no tmpfs can be mounted here")
	}
	r.Dirs.Cache = small.Dir
	e := Entry{Disk: 5 * mib}
	equal(t, "disks that are about to be copied", len(r.fill(e, 10, "disk")), 3)
	if _, err := r.start(e); !errors.Is(err, syscall.ENOSPC) || errkind.Named(err).Status != 429 || !strings.Contains(err.Error(), small.Dir) {
		t.Error(err)
	}
}

func TestRacingStartsTakeExactlyTheLimit(t *testing.T) {
	r := newRig(t, sandbox.Limits{Sandboxes: 8})
	r.fill(pooled, 5, "")
	var racing sync.WaitGroup
	var admitted atomic.Int32
	for range 30 {
		racing.Go(func() {
			if _, err := r.start(guest); err == nil {
				admitted.Add(1)
			} else if !errors.Is(err, sandbox.ErrNoRoom) {
				t.Error(err)
			}
		})
		racing.Go(func() { _, _ = r.start(pooled) })
	}
	racing.Wait()
	equal(t, "admitted", admitted.Load(), 8)
	equal(t, "room", r.room().Sandboxes, sandbox.Resource{Limit: 8, Used: 8})
}

func TestWaitingSandboxesGiveWayOnlyIfThatHelps(t *testing.T) {
	r := newRig(t, sandbox.Limits{CPUs: 8})
	r.fill(guest, 1, "")
	waiting := r.fill(pooled, 10, "cpus")
	equal(t, "room", r.room().CPUs, sandbox.Resource{Limit: 8, Used: 2, Waiting: 6, Free: 6})
	equal(t, "too large", len(r.fill(Entry{CPUs: 7}, 1, "cpus")), 0)
	equal(t, "gave way in vain", r.yields.Load(), 0)

	r.claimed.Store(waiting[0].ID, true)
	equal(t, "started", len(r.fill(Entry{CPUs: 3}, 2, "cpus")), 1)
	equal(t, "gave way", r.yields.Load(), 2)
}

func TestAPoolLeavesAGap(t *testing.T) {
	r := newRig(t, sandbox.Limits{Overcommit: 1})
	equal(t, "waiting", len(r.fill(pooled, 30, "memory")), 21)
	r.fill(guest, 1, "")
	equal(t, "gave way", r.yields.Load(), 0)
}

func TestTheDeadHoldNoRoom(t *testing.T) {
	r := newRig(t, sandbox.Limits{Sandboxes: 3})
	running := r.fill(guest, 2, "")
	r.fill(pooled, 1, "")
	// A child of another test may hold a lock for a moment, so the directories go too.
	for _, e := range running {
		r.kill(e.ID)
		fatal.If(t, os.Remove(filepath.Join(r.Dirs.Sandboxes(), e.ID)))
	}
	r.fill(running[0], 1, "") // resumed
	r.fill(guest, 1, "")
	equal(t, "room", r.room().Sandboxes, sandbox.Resource{Limit: 3, Used: 2, Waiting: 1, Free: 1})
}

func TestADamagedLedgerIsMended(t *testing.T) {
	r := newRig(t, sandbox.Limits{Sandboxes: 2})
	e := r.fill(guest, 1, "")[0]
	fatal.If(t, os.WriteFile(filepath.Join(r.Dirs.Data, ledgerFile), []byte(strings.Repeat("../.", 16)+strings.Repeat("f", 100)), 0o600))
	fatal.If(t, Report(t.Context(), r.Dirs, e))
	equal(t, "started", len(r.fill(guest, 5, "sandboxes")), 1)
}

// BenchmarkAdmit reads this machine's real figures. Each round includes a Leave,
// which a start does not pay for.
func BenchmarkAdmit(b *testing.B) {
	for _, running := range []int{0, 100, 1000} {
		b.Run(fmt.Sprint(running), func(b *testing.B) {
			r := newRig(b, sandbox.Limits{Overcommit: 1000})
			r.available(1000 * gib)
			for _, e := range r.fill(guest, running, "") {
				e.Private, e.Shared, e.Template, e.Measured = 32*mib, 10*mib, 7, true
				fatal.If(b, Report(b.Context(), r.Dirs, e))
			}
			e := r.fill(guest, 1, "")[0]
			r.root = ""
			for b.Loop() {
				Leave(r.Dirs, e.ID)
				fatal.If(b, r.Admit(b.Context(), e, nil))
			}
		})
	}
}
