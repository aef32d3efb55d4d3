package firecracker

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cgroupParent holds a cgroup for each jailed VMM, named by its id.
	cgroupParent = cgroupRoot + "/sbxkit"
)

// CheckCgroups says why jailed VMMs get no CPU, memory and process limits on
// this host, or returns nil if they do.
func CheckCgroups() error {
	list, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return errors.New(cgroupRoot + " is not cgroup v2")
	}
	for _, name := range []string{"cpu", "memory", "pids"} {
		if !slices.Contains(strings.Fields(string(list)), name) {
			return fmt.Errorf("cgroup v2 has no %s controller", name)
		}
	}
	return nil
}

// limits leave room for what the VMM needs beside its guest.
func limits(spec vmm.Spec) map[string]string {
	const period = 100_000 // microseconds
	memory := spec.Memory + spec.Memory/32 + 128<<20
	if spec.Boot != nil {
		memory += spec.Memory // for the snapshot, on its way to the disk
	}
	return map[string]string{
		"cpu.max":    fmt.Sprint(spec.CPUs*period+period/2, period),
		"memory.max": fmt.Sprint(memory),
		"pids.max":   fmt.Sprint(spec.CPUs + 16),
	}
}

// spawnLimited starts cmd in a cgroup of its own. It is born there: moving it,
// as the jailer would, waits for an RCU grace period, which takes longer than
// loading a snapshot.
func spawnLimited(cmd *exec.Cmd, spec vmm.Spec) (pid int, err error) {
	if err := prepareParent(); err != nil {
		return 0, err
	}
	// Until it has its process, removeAbandoned would take the cgroup for litter.
	lock, err := flock.Open(cgroupParent, flock.Shared)
	if err != nil {
		return 0, err
	}
	defer lock.Close()
	dir := filepath.Join(cgroupParent, spec.ID)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return 0, err
	}
	for name, value := range limits(spec) {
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

func prepareParent() error {
	const control = "/cgroup.subtree_control"
	if enabled, _ := os.ReadFile(cgroupParent + control); strings.Contains(string(enabled), "pids") {
		return nil
	}
	if err := os.MkdirAll(cgroupParent, 0o755); err != nil {
		return err
	}
	for _, dir := range []string{cgroupRoot, cgroupParent} {
		if err := os.WriteFile(dir+control, []byte("+cpu +memory +pids"), 0); err != nil {
			return fmt.Errorf("%w (a container needs the host's cgroup namespace, or SBX_JAILER=off)", err)
		}
	}
	return nil
}

// removeCgroup waits for the VMM to leave: it closes its output well before it
// has given back a large guest's memory.
func removeCgroup(id string) error {
	dir := filepath.Join(cgroupParent, id)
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
func removeAbandoned() {
	parent, err := flock.Open(cgroupParent, flock.TryExclusive)
	if err != nil {
		return // the next VM to end tries again
	}
	defer parent.Close()
	entries, _ := parent.ReadDir(0)
	for _, entry := range entries {
		if entry.IsDir() {
			_ = unix.Rmdir(filepath.Join(cgroupParent, entry.Name()))
		}
	}
}
