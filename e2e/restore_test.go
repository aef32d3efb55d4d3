package e2e

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/restorebench"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func TestClonesAreSeparate(t *testing.T) {
	n, ref := newNode(t), busybox.ref(t)
	h, clones := n.host(), make([]*host.Sandbox, 8)
	var group errgroup.Group
	for i := range clones {
		group.Go(func() (err error) {
			clones[i], err = h.Start(t.Context(), ref, host.StartOptions{})
			return err
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	assertEqual(t, "listed", len(strings.Fields(n.ok("sbxpull", "ps", "-q").stdout)), len(clones))

	seen := map[string]bool{}
	for _, clone := range clones {
		before := time.Now().Unix()
		facts := strings.Fields(n.sh(clone.ID(), `read uuid </proc/sys/kernel/random/uuid; test ! -e mine; >mine
			read machine </etc/machine-id; read name </etc/hostname; grep -q "$name" /etc/hosts; date "+%s $uuid $machine $name $HOSTNAME"`))
		// The clock is set at a moment that may be seconds old on a busy host.
		if clock, _ := strconv.ParseInt(facts[0], 10, 64); clock < clone.Info().Started.Unix()-60 || clock > time.Now().Unix()+1 {
			t.Errorf("the guest's clock read %d at about %d", clock, before)
		}
		assertEqual(t, "hostnames", facts[3]+" "+facts[4], clone.ID()+" "+clone.ID())
		for _, unique := range facts[1:3] {
			if seen[unique] {
				t.Errorf("two clones have %s", unique)
			}
			seen[unique] = true
		}
	}
}

func TestOnRestore(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), hooked.ref(t)
	n.env = []string{"TOKEN=made-up-token"}
	one, two := n.start(ref, "-e", "JOB_KEY=one", "--secret", "id=t,env=TOKEN"), n.start(ref, "-e", "JOB_KEY=two")
	assertEqual(t, "first clone", n.sh(one.ID, `echo $JOB_KEY; cat /tmp/hook`), "one\none\nmade-up-token")
	assertEqual(t, "second clone", n.sh(two.ID, `echo $JOB_KEY; cat /tmp/hook`), "two\ntwo")
	n.ok("sbxpull", "stop", one.ID, two.ID)

	r := n.fails("on_restore: exit status 7", "sbxpull", "start", ref, "-e", "HOOK_FAILS=1", "--secret", "id=t,env=TOKEN")
	assertContains(t, r.stderr, "the hook says no")
	assertEqual(t, "the secret is in the message", strings.Contains(r.stderr, "made-up-token"), false)
	n.assertNoSandboxes()
}

func TestDiskAndMemoryStayAPair(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), hooked.ref(t)
	export := func() (dir, sums string) {
		dir = t.TempDir()
		n.ok("sbxpull", "export", ref, dir)
		for _, name := range []string{"memory", "vmstate", "rootfs.ext4", "scratch.ext4"} {
			sums += fileSum(t, filepath.Join(dir, name))
		}
		return dir, sums
	}
	dir, before := export()
	testimage.Fsck(t, filepath.Join(dir, "rootfs.ext4"))

	// The second start has its disk from a spare that the first left.
	for range 2 {
		id := n.start(ref).ID
		got := n.sh(id, `sleep 1; sync; echo 3 >/proc/sys/vm/drop_caches; cat churn/* >/dev/null; tr -d w <big | wc -c; wc -c <big
			echo spoilt >big; sync; cat /sys/fs/ext4/*/errors_count`, "-u", "root")
		assertEqual(t, "other bytes, size and errors", got, "0\n3145728\n0\n0\n0") // of the image, the modules and the scratch disk
		n.ok("sbxpull", "stop", id)
	}
	_, after := export()
	assertEqual(t, "the template's files", after, before)
}

func fileSum(t *testing.T, path string) string {
	t.Helper()
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	sum := sha256.New()
	if _, err := io.Copy(sum, f); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("%x ", sum.Sum(nil))
}

func TestPorts(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	info := n.start(ref, "-p", "0:8080")
	address := info.Ports[0].Address
	assertContains(t, address, "127.0.0.1:")
	assertEqual(t, "page", get(t, "http://"+address), "served\n")
	n.fails("is in use", "sbxpull", "start", ref, "-p", address+":8080")

	sandbox, err := n.host().Sandbox(info.ID)
	if err != nil {
		t.Fatal(err)
	}
	later, err := sandbox.Forward(t.Context(), host.Port{Guest: 8080})
	if err != nil {
		t.Fatal(err)
	}
	assertEqual(t, "page on a later port", get(t, "http://"+later.Address), "served\n")
	if _, err := sandbox.Dial(t.Context(), 8081); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialling a closed port: %v", err)
	}
}

func get(t *testing.T, url string) string {
	t.Helper()
	response, err := (&http.Client{Timeout: patience}).Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}

func TestEndsAreReported(t *testing.T) {
	t.Parallel()
	ref := busybox.ref(t)
	for name, c := range map[string]struct {
		flags                 []string
		end                   func(n *node, info host.SandboxInfo) error
		reason, cause, listed string
	}{
		"supervisor killed": {reason: "supervisor died", cause: "killed", end: func(_ *node, info host.SandboxInfo) error {
			return syscall.Kill(info.PID, syscall.SIGKILL)
		}},
		"VMM killed": {reason: "killed from outside", cause: "killed", end: func(_ *node, info host.SandboxInfo) error {
			return syscall.Kill(info.VMMPID, syscall.SIGKILL)
		}},
		"kernel crash": {reason: "sysrq", cause: "panic", end: func(n *node, info host.SandboxInfo) error {
			n.fails("has stopped", "sbxpull", "exec", "-u", "root", info.ID, "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
			return nil
		}},
		"time-to-live": {reason: "time-to-live", cause: "ttl", listed: "expired", flags: []string{"--ttl", "1s"}, end: func(*node, host.SandboxInfo) error { return nil }},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			info := n.start(ref, c.flags...)
			if err := c.end(n, info); err != nil {
				t.Fatal(err)
			}
			// No command runs meanwhile: the VMM ends by itself.
			eventually(t, "the VMM has ended", func() bool { return len(processesIn(n.dirs.Sandboxes(), n.dirs.Disks())) == 0 })
			assertEqual(t, "status", n.fails(c.reason, "sbxpull", "exec", info.ID, "--", "true").code, 125)
			assertContains(t, n.ok("sbxpull", "ps", "-a").stdout, info.ID, cmp.Or(c.listed, "failed"))
			assertEqual(t, "cause", string(n.info(info.ID).Cause), c.cause)
			n.ok("sbxpull", "stop", info.ID)
			assertEqual(t, "ps after stop", n.ok("sbxpull", "ps", "-aq").stdout, "")
		})
	}
}

func TestInterruptedRunLeavesNothing(t *testing.T) {
	t.Parallel()
	ref := busybox.ref(t)
	for _, c := range []struct {
		signal    syscall.Signal
		whenReady bool
	}{{syscall.SIGINT, false}, {syscall.SIGINT, true}, {syscall.SIGKILL, true}} {
		t.Run(fmt.Sprintf("%v, ready %v", c.signal, c.whenReady), func(t *testing.T) {
			n := newNode(t)
			cmd := n.command("sbxpull", "run", ref, "--", "sh", "-c", "echo; sleep 999")
			stdout, err := cmd.StdoutPipe()
			if err = errors.Join(err, cmd.Start()); err != nil {
				t.Fatal(err)
			}
			if !c.whenReady {
				eventually(t, "the sandbox has a directory", func() bool {
					dirs, _ := os.ReadDir(n.dirs.Sandboxes())
					return len(dirs) > 0
				})
			} else if _, err := bufio.NewReader(stdout).ReadByte(); err != nil {
				t.Fatal(err)
			}
			_, _ = cmd.Process.Signal(c.signal), cmd.Wait()
			if c.signal == syscall.SIGINT {
				assertEqual(t, "status", cmd.ProcessState.ExitCode(), 130)
				left, _ := os.ReadDir(n.dirs.Sandboxes())
				assertEqual(t, "directories left at exit", len(left), 0)
			}
			n.assertNoSandboxes()
		})
	}
}

func TestBenchReportsEachPhase(t *testing.T) {
	t.Parallel()
	var r restorebench.Result
	newNode(t).json(&r, "sbxpull", "bench", busybox.ref(t), "--runs", "1", "--parallel", "2", "--check", "--evict")
	var names []string
	for _, timing := range r.Timings {
		if names = append(names, timing.Name); timing.P50 <= 0 || timing.P95 < timing.P50 {
			t.Errorf("%+v", timing)
		}
	}
	assertEqual(t, "phases", strings.Join(names, " "), "process template disk launch load agent ready checked")
	assertEqual(t, "conditions", fmt.Sprint(r.VMM, r.Starts, r.PageCache), fmt.Sprint(vmmName(), 2, "evicted"))
}

// It is not parallel, since it counts this process's reads.
func TestStartReadsNoLargeFile(t *testing.T) {
	n, ref := newNode(t), busybox.ref(t)
	n.ok("sbxpull", "pull", ref)
	bytesRead := func(pid int) (count int) {
		if _, err := fmt.Sscanf(readFile(t, fmt.Sprintf("/proc/%d/io", pid)), "rchar: %d", &count); err != nil {
			t.Fatal(err)
		}
		return count
	}
	before := bytesRead(os.Getpid())
	sandbox, err := n.host().Start(t.Context(), ref, host.StartOptions{})
	if err != nil {
		t.Fatal(err)
	}
	// The rootfs is over 1 MiB, and the memory far more.
	if read := bytesRead(os.Getpid()) - before + bytesRead(sandbox.Info().PID); read > 1<<20 {
		t.Errorf("a start from the cache read %d bytes", read)
	}
	assertEqual(t, "labelled as from the cache", sandbox.Info().CachedTag, true)
}

// With it, a guest now and then panics on QEMU 7.2.
func TestEmulatedKernelsDoWithoutCmpxchg16b(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	sandbox := must1(n.host().Start(t.Context(), busybox.ref(t), host.StartOptions{}))(t)
	if !inLab && !must1(sandbox.Config(t.Context()))(t).Platform.Emulated {
		t.Skip("this guest is on a real CPU")
	}
	assertEqual(t, "the kernel's features", n.sh(sandbox.ID(), "grep -m1 ^flags /proc/cpuinfo | grep -o 'cx[0-9]*'"), "cx8")
}
