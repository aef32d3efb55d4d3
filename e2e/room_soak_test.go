//go:build soak

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/sandbox"
)

func (n *node) failed() []host.SandboxInfo {
	return slices.DeleteFunc(must1(n.host().Sandboxes())(n.t), func(info host.SandboxInfo) bool { return info.State != host.StateFailed })
}

func TestSoakAGuestThatFillsTheDiskStopsAlone(t *testing.T) {
	skipInLab(t, "a jail cannot mount files of another namespace")
	disk, n, ref := storetest.NewDisk(t, 320<<20), newNode(t), busybox.ref(t)
	if !disk.Small {
		t.Skip("no tmpfs can be mounted here")
	}
	n.home, n.dirs = disk.Dir, must1(home.Find(disk.Dir))(t)
	neighbour := n.start(ref).ID
	t.Cleanup(func() { n.try("sbxpull", "stop", neighbour) })
	n.sh(neighbour, "dd if=/dev/urandom of=kept bs=1M count=20 conv=fsync 2>&1; md5sum kept >sum")
	disk.Fill(t, 120<<20)
	n.ok("sbxpull", "exec", "-d", neighbour, "--", "/bin/sh", "-c",
		"i=0; while dd if=/dev/zero of=log bs=4k seek=$i count=1 conv=fsync; do i=$((i+1)); done; touch /dev/shm/failed")

	for i, flags := range [][]string{nil, {"--state", "large", "--state-size", "1GiB", "-w", "/state"}} {
		hog, dir := n.start(ref, flags...).ID, []string{n.dirs.Disks(), n.dirs.Volumes()}[i]
		n.fails("the disk that holds "+dir+" for this sandbox: it was filling that disk", "sbxpull", "exec", hog, "--", "/bin/sh", "-c", "dd if=/dev/zero of=big bs=1M conv=fsync; sleep 60")
		assertEqual(t, "cause", n.failed()[i].Cause, sandbox.CauseDisk)
		t.Log(n.failed()[i].Reason)
		assertContains(t, n.sh(neighbour, "[ ! -e /dev/shm/failed ]; [ -s log ]; sync; echo 3 >/proc/sys/vm/drop_caches; md5sum -c sum", "-u", "root"), "OK")
	}
}

func TestSoakAGuestThatSpinsLeavesItsNeighboursAShare(t *testing.T) {
	n := newNode(t)
	neighbour := n.start(busybox.ref(t)).ID
	work := func() time.Duration {
		began := time.Now()
		assertEqual(t, "the neighbour's sum", n.sh(neighbour, "seq 100000 | awk '{ n += $1 % 7 } END { print n }'"), "300000")
		return time.Since(began)
	}
	work()
	alone := work()
	var hogs []string
	for range 2 {
		hog := n.start(hooked.ref(t)).ID
		n.ok("sbxpull", "exec", "-d", hog, "--", "/bin/sh", "-c", "for i in $(seq 32); do while :; do :; done & done; wait")
		hogs = append(hogs, hog)
	}
	t.Logf("alone %v; beside two guests of two CPUs and 32 loops each, %v", alone, work())
	assertEqual(t, "a new sandbox", n.ok("sbxpull", "run", busybox.ref(t)).stdout, "hello\n")
	n.ok("sbxpull", append([]string{"stop"}, hogs...)...)
}

// smallCgroup makes a cgroup below this process's. It returns the file that takes
// a process into it, and a count of the kills there.
func smallCgroup(n *node, limit int) (procs string, kills func() int) {
	t, name := n.t, "sbxkit-test-"+filepath.Base(n.home)
	needRoot(t, "make a cgroup")
	var dir, events string
	write := func(file, text string) { fatal.If(t, os.WriteFile(file, []byte(text), 0o600)) }
	if own := regexp.MustCompile(`:memory:(.*)`).FindStringSubmatch(readFile(t, "/proc/self/cgroup")); own != nil {
		dir = filepath.Join("/sys/fs/cgroup/memory", own[1], name)
		fatal.If(t, os.Mkdir(dir, 0o755))
		write(dir+"/memory.limit_in_bytes", fmt.Sprint(limit))
		procs, events = dir+"/cgroup.procs", dir+"/memory.oom_control"
	} else if inLab {
		dir = "/sys/fs/cgroup/" + name
		write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
		fatal.If(t, os.MkdirAll(dir+"/daemon", 0o755))
		write(dir+"/memory.max", fmt.Sprint(limit))
		write(n.dirs.ConfigFile(), "cgroup_parent: "+name)
		procs, events = dir+"/daemon/cgroup.procs", dir+"/memory.events"
	} else {
		t.Skip("with cgroup v2, this runs in the lab")
	}
	t.Cleanup(func() {
		n.try("sbxpull", append([]string{"stop"}, strings.Fields(n.ok("sbxpull", "ps", "-aq").stdout)...)...)
		eventually(t, "the cgroup is removed", func() bool {
			_, _ = syscall.Rmdir(dir+"/daemon"), syscall.Rmdir(dir+"/sbxkit")
			return syscall.Rmdir(dir) == nil
		})
	})
	return procs, func() int {
		return must1(strconv.Atoi(regexp.MustCompile(`oom_kill (\d+)`).FindStringSubmatch(readFile(t, events))[1]))(t)
	}
}

func TestSoakTheKernelTakesGuestsFirst(t *testing.T) {
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	const limit = 384 << 20
	procs, kills := smallCgroup(n, limit)
	d := n.serve(ref, 1)
	fatal.If(t, os.WriteFile(procs, fmt.Append(nil, d.cmd.Process.Pid), 0))
	fatal.If(t, d.claim(ref, host.StartOptions{}).Stop(ctx)) // it began outside the cgroup
	if room := must1(d.Room(ctx))(t); room.Memory.Limit > limit {
		t.Errorf("the cgroup's limit is not the node's: %+v", room.Memory)
	}
	var ids []string
	for range 4 {
		ids = append(ids, d.claim(ref, host.StartOptions{}).ID())
	}
	d.waitFull()
	waiting := d.warm()[0]
	eventually(t, "the waiting guest is ranked", func() bool { return oomScore(t, waiting.VMMPID) == 1000 })

	// Together they want more than the cgroup has.
	for _, id := range ids {
		n.try("sbxpull", "exec", "-u", "root", id, "--", "/bin/sh", "-c", "mount -t tmpfs -o size=110m big /srv; tr '\\0' x </dev/zero >/srv/big")
		t.Logf("%d killed, and memory is %+v", kills(), must1(d.Room(ctx))(t).Memory)
	}
	lived := slices.DeleteFunc(ids, func(id string) bool { return n.try("sbxpull", "exec", id, "--", "true").code != 0 })
	if len(lived) == 0 || len(lived) == 4 {
		t.Errorf("of four guests, %d lived", len(lived))
	}
	eventually(t, "each that died has its record", func() bool { return len(n.failed()) >= 5-len(lived) })
	failed := n.failed()
	for _, info := range failed {
		assertEqual(t, "cause", info.Cause, sandbox.CauseMemory)
		assertContains(t, info.Reason, "kernel killed")
	}
	if !slices.ContainsFunc(failed, func(info host.SandboxInfo) bool { return info.ID == waiting.ID }) {
		t.Errorf("the waiting sandbox outlived these: %+v", failed)
	}
	var err error
	for range limit / (32 << 20) {
		if _, err = d.Claim(ctx, ref, host.StartOptions{}); err != nil {
			break
		}
	}
	assertIs(t, err, host.ErrNoRoom)
	t.Log(err)
}

func TestSoakIdleGuestsMayExceedTheMachine(t *testing.T) {
	n := newNode(t)
	large := &sharedTemplate{name: "large", recipe: func(t *testing.T) (string, []string) {
		return writeTree(t, map[string]string{"template.yaml": "name: large\nmemory: 1GiB\nfrom: " + busyboxImage(t)}), nil
	}}
	skipInLab(t, "it has too little memory")
	for overcommit, want := range map[float64]int{0: 28, 1: 3} {
		h := must1(host.Open(host.Options{Home: n.home, Limits: host.Limits{Memory: 7 << 29, Overcommit: overcommit}}))(t)
		var started []*host.Sandbox
		for range 28 {
			s, err := h.Start(t.Context(), large.ref(t), host.StartOptions{Ephemeral: true})
			if err != nil {
				assertIs(t, err, host.ErrNoRoom)
				break
			}
			started = append(started, s)
		}
		assertEqual(t, fmt.Sprint("guests of 1 GiB in 3.5, with an overcommit of ", overcommit), len(started), want)
		var held int64
		for _, s := range started {
			held += must1(s.Stats(t.Context()))(t).Memory
		}
		t.Logf("%d VMMs hold %d MiB, and count as %d", len(started), held>>20, must1(h.Room())(t).Memory.Used>>20)
		for _, s := range started {
			fatal.If(t, s.Stop(t.Context()))
		}
	}
}
