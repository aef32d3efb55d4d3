package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/cpuinfo"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/test/lab"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// diskSize is sparse, as is the machine's memory.
const diskSize = 64 << 30

// bundledVirtiofsd is the one that QEMU shipped until 7.2. Its successor takes other flags.
const bundledVirtiofsd = "/usr/lib/qemu/virtiofsd"

type tools struct{ qemu, virtiofsd string }

func findTools() (t tools, err error) {
	if runtime.GOARCH != "amd64" {
		return t, errors.New("the lab needs an x86-64 host")
	}
	if t.qemu, err = exec.LookPath(qemu.Program()); err != nil {
		return t, fmt.Errorf("%w: install qemu-system-x86", err)
	}
	for _, name := range []string{"/usr/libexec/virtiofsd", "virtiofsd", bundledVirtiofsd} {
		if t.virtiofsd, err = exec.LookPath(name); err == nil {
			return t, nil
		}
	}
	return t, errors.New("virtiofsd is not installed")
}

// machine is the running lab.
type machine struct {
	port      *os.File
	processes []*exec.Cmd
	// Both processes write to one pipe, which fills console until logged is closed.
	console bytes.Buffer
	logged  chan struct{}
}

func boot(ctx context.Context, tools tools, k *kernel.Kernel) (*machine, error) {
	memory, err := units.ParseSize(cmp.Or(os.Getenv("SBX_LAB_MEMORY"), "4GiB"))
	if err != nil {
		return nil, fmt.Errorf("SBX_LAB_MEMORY: %w", err)
	}
	files, err := prepare(k)
	if err != nil {
		return nil, err
	}
	defer files.close()
	output, outputEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	m := &machine{port: files.port, logged: make(chan struct{})}
	go func() {
		defer close(m.logged)
		_, _ = m.console.ReadFrom(output)
	}()

	server := fileServer(ctx, tools.virtiofsd)
	server.ExtraFiles = []*os.File{files.fsListener}
	emulator := exec.CommandContext(ctx, tools.qemu, arguments(k, memory)...)
	emulator.ExtraFiles = []*os.File{files.fsClient, files.portEnd, files.initramfs, files.disk}
	emulator.SysProcAttr = &syscall.SysProcAttr{}
	for _, cmd := range []*exec.Cmd{server, emulator} {
		cmd.Stdout, cmd.Stderr = outputEnd, outputEnd
		cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
		if err = cmd.Start(); err != nil {
			break
		}
		m.processes = append(m.processes, cmd)
	}
	outputEnd.Close()
	if err != nil {
		m.stop()
		return nil, err
	}
	return m, nil
}

// stop ends the machine and returns its console.
func (m *machine) stop() string {
	for _, cmd := range m.processes {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	<-m.logged
	return m.console.String()
}

// inherited are the files that the two processes inherit. None has a name by
// the time they start, so a killed lab leaves nothing behind.
type inherited struct {
	fsListener, fsClient, portEnd, initramfs, disk *os.File
	port                                           *os.File // our end
}

func (f *inherited) close() {
	for _, file := range []*os.File{f.fsListener, f.fsClient, f.portEnd, f.initramfs, f.disk} {
		file.Close()
	}
}

// prepare leaves files open when it fails, as the program then ends.
func prepare(k *kernel.Kernel) (*inherited, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "lab")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	initramfs, disk := filepath.Join(dir, "initramfs"), filepath.Join(dir, "disk")
	var f inherited
	var errs [5]error
	errs[0] = k.WriteInitramfs(initramfs, filepath.Join(filepath.Dir(self), "labinit"))
	errs[1] = ext4.WriteEmpty(disk, ext4.EmptyOptions{Size: diskSize})
	f.initramfs, errs[2] = os.Open(initramfs)
	f.disk, errs[3] = os.Open(disk)
	f.fsListener, f.fsClient, errs[4] = pendingConnection(filepath.Join(dir, "fs"))
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	f.port, f.portEnd, err = newPort()
	return &f, err
}

// newPort returns a socket that takes deadlines, and its far end.
func newPort() (near, far *os.File, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(pair[0]), "port"), os.NewFile(uintptr(pair[1]), "port"), nil
}

// pendingConnection returns a listening socket, and a client that waits to be accepted.
func pendingConnection(path string) (listening, client *os.File, err error) {
	listener, err := unixsock.Listen(path)
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	conn, err := unixsock.Dial(path)
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	if listening, err = listener.File(); err == nil {
		client, err = conn.File()
	}
	return listening, client, err
}

// fileServer serves the host's files, with its caller's rights, to descriptor 3.
func fileServer(ctx context.Context, program string) *exec.Cmd {
	args := []string{"--fd=3", "--shared-dir=/", "--cache=always", "--sandbox=none"}
	if program == bundledVirtiofsd {
		args = []string{"--fd=3", "--rlimit-nofile=0", "-o", "source=/,cache=always,sandbox=chroot,no_readdirplus,log_level=warn"}
	}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	if os.Geteuid() != 0 { // the lab's root is this user
		cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd
}

func arguments(k *kernel.Kernel, memory int64) []string {
	// Nothing in the lab is secret from anything else, and hardening is slow to emulate.
	cmdline := "quiet console=ttyS0 panic=-1 reboot=t cryptomgr.notests mitigations=off init_on_alloc=0 " +
		"tsc=reliable no_timer_check nowatchdog i8042.noaux i8042.nokbd"
	if cpu, err := cpuinfo.Host(); err == nil && cpu.TSCKHz() > 0 {
		cmdline += " tsc_early_khz=" + strconv.Itoa(cpu.TSCKHz())
	}
	size := fmt.Sprintf("%dM", memory>>20)
	return []string{
		// Before QEMU 8, cmpxchg16b leaves garbage in the flags, which can panic either kernel.
		"-accel", "tcg", "-cpu", "EPYC,+svm,+npt,-cx16,check=off",
		// With more CPUs, QEMU 7.2 now and then runs stale code after the kernel has
		// patched itself, as it does for each first VM, and the lab panics on an int3.
		"-smp", cmp.Or(os.Getenv("SBX_LAB_CPUS"), "1"),
		"-machine", "microvm,memory-backend=ram,acpi=on,rtc=on,pit=on,pic=on",
		"-m", size, "-object", "memory-backend-memfd,id=ram,share=on,size=" + size,
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-global", "virtio-mmio.force-legacy=false",
		"-chardev", "socket,id=fs,fd=3", "-device", "vhost-user-fs-device,chardev=fs,tag=" + lab.HostTag,
		"-chardev", "socket,id=port,fd=4", "-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=port",
		"-kernel", k.Path, "-initrd", "/proc/self/fd/5", "-append", cmdline,
		"-drive", "id=disk,if=none,format=raw,cache=unsafe,file=/proc/self/fd/6", "-device", "virtio-blk-device,drive=disk",
	}
}
