package firecracker_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/vmmtest"
)

// installed returns the real Firecracker, which these tests run only in the lab.
func installed(t testing.TB, jailer string) vmm.Driver {
	if os.Getenv("SBX_LAB") == "" {
		t.Skip("a real Firecracker runs only under scripts/lab: see scripts/test-firecracker")
	}
	t.Setenv("SBX_JAILER", jailer)
	choice, err := platform.Choose(home.Dirs{Cache: t.TempDir()}, "firecracker")
	fatal.If(t, err)
	return choice.Driver
}

func TestLab(t *testing.T) {
	jailed, unjailed := installed(t, ""), installed(t, "off")
	defer syscall.Umask(syscall.Umask(0o077)) // so that no file is the jail's to read by chance
	mounts := read(t, "/proc/self/mountinfo")
	template := vmmtest.Build(t, jailed)

	var memory syscall.Stat_t
	fatal.If(t, syscall.Stat(template.Spec(t, "scratch").Restore.Memory, &memory))
	if memory.Blocks*512 >= memory.Size || memory.Uid != 0 {
		t.Errorf("the memory file belongs to %d and holds %d of its %d bytes", memory.Uid, memory.Blocks*512, memory.Size)
	}
	fatal.If(t, os.Mkdir("/sys/fs/cgroup/sbxkit/abandoned", 0o755))
	t.Run("Confined", func(t *testing.T) { testConfined(t, jailed, template) })
	t.Run("Jailed", template.Run)
	t.Run("Unjailed", template.On(unjailed).Run)

	if now := read(t, "/proc/self/mountinfo"); now != mounts {
		t.Errorf("the host's mounts changed from\n%s\nto\n%s", mounts, now)
	}
	if left, _ := filepath.Glob("/sys/fs/cgroup/sbxkit/*/cgroup.procs"); len(left) > 0 {
		t.Errorf("cgroups were left behind: %v", left)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	fatal.If(t, err)
	return strings.TrimSpace(string(text))
}

// status returns a field of /proc/PID/status.
func status(t *testing.T, pid int, field string) string {
	_, rest, _ := strings.Cut(read(t, fmt.Sprintf("/proc/%d/status", pid)), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// testConfined looks at a jailed VMM from outside. Its directory is on another
// filesystem than its template, one that allows neither devices nor programs.
func testConfined(t *testing.T, driver vmm.Driver, template vmmtest.Template) {
	spec := template.Spec(t, "scratch")
	spec.Dir = t.TempDir()
	fatal.If(t, unix.Mount("tmpfs", spec.Dir, "tmpfs", unix.MS_NODEV|unix.MS_NOEXEC, ""))
	t.Cleanup(func() { fatal.If(t, unix.Unmount(spec.Dir, 0)) })
	g, other := vmmtest.Start(t, driver, spec), vmmtest.Start(t, driver, template.Spec(t, "other"))
	g.Expect("read /kept", "warm")
	proc := fmt.Sprintf("/proc/%d/", g.PID)

	if uids := status(t, g.PID, "Uid"); slices.Contains(strings.Fields(uids), "0") || uids == status(t, other.PID, "Uid") {
		t.Errorf("the VMM's user ids are %s, and another's %s", uids, status(t, other.PID, "Uid"))
	}
	for field, want := range map[string]string{"CapPrm": "0000000000000000", "Groups": "", "Seccomp": "2", "NoNewPrivs": "1"} {
		if got := status(t, g.PID, field); got != want {
			t.Errorf("%s is %q, want %q", field, got, want)
		}
	}
	for _, name := range []string{"mnt", "pid", "net", "ipc", "uts"} {
		theirs, _ := os.Readlink(proc + "ns/" + name)
		if ours, _ := os.Readlink("/proc/self/ns/" + name); theirs == ours || theirs == "" {
			t.Errorf("the VMM's %s namespace is %q, and ours %q", name, theirs, ours)
		}
	}
	checkJailFiles(t, proc, spec)

	cgroup := "/sys/fs/cgroup" + strings.TrimPrefix(read(t, proc+"cgroup"), "0::")
	for name, want := range map[string]string{"cpu.max": "150000 100000", "memory.max": fmt.Sprint(472 << 20), "pids.max": "17"} {
		if got := read(t, filepath.Join(cgroup, name)); got != want {
			t.Errorf("%s/%s is %q, want %q", cgroup, name, got, want)
		}
	}

	keeper := fmt.Sprintf("/proc/%d", atoi(t, status(t, g.PID, "Uid"))-0x70000000)
	contains(t, read(t, keeper+"/comm"), "cat")
	g.Stop()
	for deadline := time.Now().Add(time.Minute); unix.Access(keeper, 0) == nil; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the jail's first process outlived it")
		}
	}
}

func atoi(t *testing.T, text string) (n int) {
	_, err := fmt.Sscan(text, &n)
	fatal.If(t, err)
	return n
}

func checkJailFiles(t *testing.T, proc string, spec vmm.Spec) {
	for _, name := range []string{"etc", "proc", "home", spec.Restore.Memory} {
		if _, err := os.Lstat(proc + "root/" + name); err == nil {
			t.Errorf("the jail has %s", name)
		}
	}
	for name, path := range map[string]string{"memory": spec.Restore.Memory, "vmstate": spec.Restore.State, "rootfs.ext4": spec.Drives[0].Path} {
		inside, err := os.Stat(proc + "root/" + name)
		fatal.If(t, err)
		if outside, _ := os.Stat(path); !os.SameFile(inside, outside) {
			t.Errorf("the jail has a copy of %s", name)
		}
		if err := unix.Access(proc+"root/"+name, unix.W_OK); err != unix.EROFS {
			t.Errorf("writing to the jail's %s gives %v", name, err)
		}
		if inside.Mode().Perm()&0o037 != 0 {
			t.Errorf("%s was opened up to %v", name, inside.Mode())
		}
	}
}

// BenchmarkLabRestore shows the jailer's share of a restore.
func BenchmarkLabRestore(b *testing.B) {
	unjailed := installed(b, "off")
	spec := vmmtest.Build(b, unjailed).Spec(b, "scratch")
	b.Run("Unjailed", func(b *testing.B) { vmmtest.Benchmark(b, unjailed, spec, "ping") })
	b.Run("Jailed", func(b *testing.B) { vmmtest.Benchmark(b, installed(b, ""), spec, "ping") })
}
