package firecracker

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

const cgroupRoot = "/sys/fs/cgroup"

// cgroups makes a cgroup for each jailed VMM, named by its id.
type cgroups struct {
	vmm.Jail
	// dir holds them and nothing else, wherever it is.
	dir string
}

func (d *driver) cgroups() cgroups {
	return cgroups{d.info.Jail, filepath.Join(cgroupRoot, filepath.Clean("/"+d.info.Jail.CgroupParent), "sbxkit")}
}

// CheckCgroups says why jailed VMMs get no CPU, memory and process limits on
// this host, or returns nil if they do.
func CheckCgroups() error {
	list, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return errors.New(cgroupRoot + " is not cgroup v2")
	}
	if name := missingController(list); name != "" {
		return fmt.Errorf("cgroup v2 has no %s controller", name)
	}
	return nil
}

// limits leave room for what the VMM needs beside its guest. Its page tables
// count, and so does the page cache of the guest's drives.
func (c cgroups) limits(spec vmm.Spec) map[string]string {
	const period = 100_000 // microseconds
	memory := spec.Memory + cmp.Or(c.MemoryRoom, spec.Memory/8+256<<20)
	if spec.Boot != nil && !spec.Boot.NeverSaved {
		memory += spec.Memory // for the snapshot, on its way to the disk
	}
	return map[string]string{
		"cpu.max":    fmt.Sprint(spec.CPUs*period+period/2, period),
		"memory.max": fmt.Sprint(memory),
		"pids.max":   fmt.Sprint(spec.CPUs + 16),
	}
}

// spawn starts cmd in a cgroup of its own. It is born there: moving it,
// as the jailer would, waits for an RCU grace period, which takes longer than
// loading a snapshot.
func (c cgroups) spawn(cmd *exec.Cmd, spec vmm.Spec) (pid int, err error) {
	if err := c.prepare(); err != nil {
		return 0, err
	}
	// Until it has its process, removeAbandoned would take the cgroup for litter.
	lock, err := flock.Open(c.dir, flock.Shared)
	if err != nil {
		return 0, err
	}
	defer lock.Close()
	dir := filepath.Join(c.dir, spec.ID)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return 0, err
	}
	for name, value := range c.limits(spec) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(value), 0); err != nil {
			return 0, err
		}
	}
	cgroup, err := os.Open(dir)
	if err != nil {
		return 0, err
	}
	defer cgroup.Close()
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(cgroup.Fd())
	return launch.Spawn(cmd)
}

func (c cgroups) prepare() error {
	if err := enableControllers(c.dir); err != nil {
		return fmt.Errorf("%w (a container needs the host's cgroup namespace, or SBX_JAILER=off; a cgroup_parent must hold no process itself)", err)
	}
	if c.CPUWeight == 0 {
		return nil
	}
	return os.WriteFile(filepath.Join(c.dir, "cpu.weight"), []byte(strconv.Itoa(c.CPUWeight)), 0)
}

// enableControllers makes dir, and lets its children have limits.
func enableControllers(dir string) error {
	control := filepath.Join(dir, "cgroup.subtree_control")
	enabled, _ := os.ReadFile(control)
	if missingController(enabled) == "" {
		return nil
	}
	if dir != cgroupRoot {
		if err := cmp.Or(enableControllers(filepath.Dir(dir)), os.MkdirAll(dir, 0o755)); err != nil {
			return err
		}
	}
	return os.WriteFile(control, []byte("+cpu +memory +pids"), 0)
}

// missingController names one that a list lacks, and that the limits need.
func missingController(list []byte) string {
	for _, name := range []string{"cpu", "memory", "pids"} {
		if !slices.Contains(strings.Fields(string(list)), name) {
			return name
		}
	}
	return ""
}

// sawOOMKill reports whether the kernel has killed a VMM for lack of memory.
func (c cgroups) sawOOMKill(id string) bool {
	events, _ := os.ReadFile(filepath.Join(c.dir, id, "memory.events")) // without it, nothing says so
	_, count, found := strings.Cut(string(events), "\noom_kill ")
	return found && !strings.HasPrefix(count, "0")
}

// remove waits for the VMM to leave: it closes its output well before it
// has given back a large guest's memory.
func (c cgroups) remove(id string) error {
	dir := filepath.Join(c.dir, id)
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(2 * time.Millisecond) {
		switch err := unix.Rmdir(dir); {
		case err == nil || errors.Is(err, fs.ErrNotExist):
			return nil
		case err != unix.EBUSY || time.Now().After(deadline):
			return fmt.Errorf("removing the cgroup %s: %w", dir, err)
		}
	}
}

// removeAbandoned removes the cgroups of VMMs whose owners were killed before
// they could. The kernel refuses to remove one that is in use.
func (c cgroups) removeAbandoned() {
	parent, err := flock.Open(c.dir, flock.TryExclusive)
	if err != nil {
		return // the next VM to end tries again
	}
	defer parent.Close()
	entries, _ := parent.ReadDir(0)
	for _, entry := range entries {
		if entry.IsDir() {
			_ = unix.Rmdir(filepath.Join(c.dir, entry.Name()))
		}
	}
}
