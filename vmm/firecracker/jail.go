package firecracker

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// jailGroup is the group of every jailed VMM, and the start of their user ids.
// The range lies above those that systemd and useradd hand to containers.
const jailGroup = 0x70000000

// jailBase is the directory, in a VM's Dir, under which the jailer works.
const jailBase = "jail"

// launchJailed starts the jailer, which becomes Firecracker. The jail is empty:
// lend puts files in it.
func (d *driver) launchJailed(spec vmm.Spec, files vmm.Files, args []string) (pid int, err error) {
	base := filepath.Join(spec.Dir, jailBase)
	program, err := filepath.EvalSymlinks(d.info.Path)
	if err != nil {
		return 0, err
	}
	if err := os.Mkdir(base, 0o700); err != nil {
		return 0, err
	}
	if err := os.Symlink(filepath.Join(jailBase, filepath.Base(program), spec.ID, "root"), filepath.Join(spec.Dir, workDir)); err != nil {
		return 0, err
	}
	keeper, err := startKeeper(files.Lifeline)
	if err != nil {
		return 0, err
	}
	defer func() {
		if err != nil {
			_ = keeper.Kill()
			_ = d.Release(spec)
		}
	}()
	cmd := exec.Command(d.info.Jailer, append([]string{
		"--id", spec.ID, "--exec-file", program, "--chroot-base-dir", base,
		// The keeper outlives the VMM, so no other running VMM has this number.
		"--uid", strconv.Itoa(jailGroup + keeper.Pid), "--gid", strconv.Itoa(jailGroup),
		// With version 1 and no limits, the jailer leaves cgroups alone.
		"--cgroup-version", "1", "--",
	}, args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = "/", files.Output, files.Output
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS}
	err = launch.OnOwnThread(func() (err error) {
		if err := allowDevices(base); err != nil {
			return fmt.Errorf("allowing devices and programs in %s: %w", base, err)
		}
		if err := enter(keeper.Pid, "pid"); err != nil {
			return err
		}
		if CheckCgroups() == nil {
			pid, err = d.cgroups().spawn(cmd, spec)
		} else {
			pid, err = launch.Spawn(cmd)
		}
		return err
	})
	return pid, err
}

// startKeeper starts the first process of a new PID namespace, which ends when
// the lifeline does. The kernel then kills the rest, and a subverted VMM can do
// nothing about it. cat does the job in a tenth of a Go program's memory.
func startKeeper(lifeline *os.File) (*os.Process, error) {
	cmd := exec.Command("cat")
	cmd.Dir, cmd.Stdin = "/", lifeline
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
	if _, err := launch.Spawn(cmd); err != nil {
		return nil, fmt.Errorf("making the jail's PID namespace (a container must be privileged, or set SBX_JAILER=off): %w", err)
	}
	return cmd.Process, nil
}

// enter moves this thread into one of the namespaces of process pid.
func enter(pid int, namespace string) error {
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/ns/%s", pid, namespace), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		err = unix.Setns(fd, 0)
	}
	if err != nil {
		return fmt.Errorf("entering the jail's %s namespace: %w", namespace, err)
	}
	return nil
}

// allowDevices lifts nodev and noexec from dir, for this thread's children
// alone: the jailer puts /dev/kvm and a copy of Firecracker there.
func allowDevices(dir string) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil || fs.Flags&(unix.ST_NODEV|unix.ST_NOEXEC) == 0 {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := unix.Mount(dir, dir, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_NOSUID, "")
}
