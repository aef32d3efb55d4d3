package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	deviceWait = time.Minute

	// private holds the agent's own mounts and files. /dev is in memory and
	// moves with the root, so none of it touches the image.
	private = "/dev/.sbx"

	inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// startKernel mounts the kernel's filesystems and loads the initramfs's modules.
func startKernel() error {
	unix.Umask(0o022)
	err := errors.Join(
		mountAt("proc", "/proc", "proc", inert, ""),
		mountAt("sysfs", "/sys", "sysfs", inert, ""),
		mountAt("devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"),
	)
	if err != nil {
		return err
	}
	modules, _ := filepath.Glob("/modules/*.ko") // the pattern is valid
	for _, path := range modules {
		// A module may be for hardware that this VM lacks. If one that is needed
		// fails, the step that needs it says so.
		if err := loadModule(path); err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
			fmt.Fprintf(os.Stderr, "sbxagent: loading %s: %v\n", path, err)
		}
	}
	return os.RemoveAll("/modules")
}

func loadModule(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.FinitModule(int(f.Fd()), "", 0)
}

// standBy does what it can of setup with no drive.
func (a *agent) standBy(*call) (wire.Record, error) {
	return nil, errors.Join(a.prepareKernel(), a.identity.openRandom())
}

func (a *agent) prepareKernel() error {
	if a.kernelReady {
		return nil
	}
	a.kernelReady = true
	return errors.Join(a.network.configure(), tuneKernel())
}

func (a *agent) setup(_ *call, s wire.Setup) (wire.Record, error) {
	if err := a.enterRoot(s); err != nil {
		return nil, err
	}
	if err := a.mounts.mountVolumes(s.Volumes); err != nil {
		return nil, err
	}
	if err := errors.Join(mountSystem(s), a.identity.install(s.Step), a.prepareKernel(), offerModules()); err != nil {
		return nil, err
	}
	openDevices()
	a.table.WatchMemory()
	cpus, err := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(cpus), "\n\n")
	return &wire.Info{Protocol: wire.Protocol, Capabilities: wire.Capabilities(), CPUInfo: first, LoopbackOnly: a.network.tap == nil}, err
}

// enterRoot makes the overlay of scratch on the image this process's root.
func (a *agent) enterRoot(s wire.Setup) error {
	const image, scratch, root = private + "/image", private + "/scratch", "/root"
	if err := errors.Join(os.Mkdir(private, 0o700), awaitDevice(s.Rootfs), awaitDevice(s.Scratch)); err != nil {
		return err
	}
	imageDevice, modulesDevice, err := splitRootfs(s)
	if modulesDevice != "" {
		err = mountAt(modulesDevice, library, "ext4", unix.MS_RDONLY|unix.MS_NOATIME, "")
	}
	if err != nil {
		return err
	}
	err = errors.Join(
		mountAt("proc", proc.Procfs, "proc", inert, ""),
		mountAt(imageDevice, image, "ext4", unix.MS_RDONLY|unix.MS_NOATIME, ""),
		mountAt(s.Scratch, scratch, "ext4", unix.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps"),
		makeMountPoints(private+"/stubs", s.Step),
	)
	if err != nil {
		return err
	}
	layers := overlay{lower: []string{image, private + "/stubs"}, dir: scratch}
	if err := layers.mount(root, s.Step); err != nil {
		return err
	}
	a.mounts.root = layers
	for _, dir := range []string{"/proc", "/sys", "/dev"} {
		if err := mountAt(dir, root+dir, "", unix.MS_MOVE, ""); err != nil {
			return err
		}
	}
	// pivot_root fails from an initramfs, and user namespaces fail after a plain chroot.
	if err := errors.Join(os.Chdir(root), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/")); err != nil {
		return fmt.Errorf("entering the image: %w", err)
	}
	return nil
}

// makeMountPoints fills a layer that lies below the image, so that an image
// with no /proc or /etc needs no change, and a build step's layer shows none.
func makeMountPoints(dir string, step bool) error {
	dirs, files := []string{"proc", "sys", "dev", "etc"}, []string{hostsFile, hostnameFile, resolverFile}
	if !step {
		dirs = append(dirs, "tmp", wire.SecretsDir, wire.ProjectDir, wire.StateDir)
		files = append(files, machineIDFile)
	}
	err := mountAt("tmpfs", dir, "tmpfs", 0, "mode=755")
	for _, name := range dirs {
		err = errors.Join(err, os.MkdirAll(filepath.Join(dir, name), 0o755))
	}
	for _, name := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	}
	if !step {
		err = errors.Join(err, unix.Chmod(dir+"/tmp", 0o1777))
	}
	return err
}

// mountSystem adds what programs expect of a container. /tmp and /run stay the image's own.
func mountSystem(s wire.Setup) error {
	shm := "mode=1777"
	if s.Shm > 0 {
		shm += fmt.Sprintf(",size=%d", s.Shm)
	}
	err := errors.Join(
		mountAt("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "mode=620,gid=5,ptmxmode=666"),
		mountAt("shm", "/dev/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, shm),
		mountAt("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, ""),
	)
	if !s.Step {
		err = errors.Join(err, mountAt("secrets", wire.SecretsDir, "tmpfs", inert, "mode=755"))
	}
	for link, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		err = errors.Join(err, os.Symlink("/proc/self/fd"+target, "/dev/"+link))
	}
	err = errors.Join(err, os.Symlink("/proc/kcore", "/dev/core"))
	_ = mountAt("mqueue", "/dev/mqueue", "mqueue", inert, "") // not every kernel has it
	return err
}

func awaitDevice(path string) error {
	for deadline := time.Now().Add(deviceWait); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if _, err := os.Stat(path); err == nil {
			return nil
		}
	}
	return fmt.Errorf("%s never appeared: the guest kernel needs CONFIG_VIRTIO_BLK and CONFIG_VIRTIO_MMIO", path)
}
