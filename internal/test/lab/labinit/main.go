// Command labinit is PID 1 in the lab. It makes a root from the host's files
// and runs one job there.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/test/lab"
)

func main() {
	mount("devtmpfs", "/dev", "devtmpfs", 0, "")
	loadModules()
	port := openPort()
	var job lab.Job
	must("reading the job", json.NewDecoder(port).Decode(&job))
	switchRoot(job.Dir)
	raiseLoopback()
	events := &reporter{encoder: json.NewEncoder(port)}
	go func() {
		for range time.Tick(lab.Pulse) {
			events.send(lab.Event{})
		}
	}()
	events.send(lab.Event{Status: new(run(job, events))})
	time.Sleep(time.Hour) // the host ends the machine
}

// must ends PID 1 and so the machine, whose console the host then prints.
func must(step string, err error) {
	if err != nil {
		fmt.Fprintf(os.Stderr, "labinit: %s: %v\n", step, err)
		os.Exit(1)
	}
}

func mount(source, target, kind string, flags uintptr, options string) {
	must("making "+target, os.MkdirAll(target, 0o755))
	must("mounting "+target, unix.Mount(source, target, kind, flags, options))
}

func loadModules() {
	paths, _ := filepath.Glob("/modules/*")
	for _, path := range paths {
		code, err := os.ReadFile(path)
		must("reading "+path, err)
		if err := unix.InitModule(code, ""); err != nil {
			fmt.Fprintf(os.Stderr, "labinit: loading %s: %v\n", path, err)
		}
	}
	_, err := os.Stat("/dev/kvm")
	must("starting KVM", err)
}

// openPort waits for the machine's one virtio-serial port, and for the host on it.
func openPort() *os.File {
	for range 6000 {
		if names, _ := filepath.Glob("/dev/vport*"); len(names) > 0 {
			if fd, err := unix.Open(names[0], unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
				for poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}; poll[0].Revents != unix.POLLOUT; {
					_, _ = unix.Poll(poll, -1)
				}
				return os.NewFile(uintptr(fd), names[0])
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
	must("opening the port", os.ErrDeadlineExceeded)
	return nil
}

// switchRoot shows the host's files under a throwaway layer. Only writes to the
// working directory reach the host.
func switchRoot(workDir string) {
	mount(lab.HostTag, "/host", "virtiofs", unix.MS_NOATIME, "")
	mount("/dev/vda", "/disk", "ext4", unix.MS_NOATIME, "")
	for _, dir := range []string{"/disk/upper", "/disk/work", "/disk/tmp"} {
		must("making "+dir, os.Mkdir(dir, 0o755))
	}
	must("opening up the temporary directory", unix.Chmod("/disk/tmp", 0o1777))
	mount("overlay", "/root", "overlay", unix.MS_NOATIME, "lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work")
	mount("devtmpfs", "/root/dev", "devtmpfs", 0, "")
	mount("devpts", "/root/dev/pts", "devpts", 0, "ptmxmode=666")
	mount("tmpfs", "/root/dev/shm", "tmpfs", 0, "")
	mount("proc", "/root/proc", "proc", 0, "")
	mount("sysfs", "/root/sys", "sysfs", 0, "")
	mount("cgroup2", "/root/sys/fs/cgroup", "cgroup2", 0, "favordynmods")
	mount("/disk/tmp", "/root"+lab.TempDir, "", unix.MS_BIND, "")
	if workDir != "/" {
		mount("/host"+workDir, "/root"+workDir, "", unix.MS_BIND, "")
	}
	for link, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		must("linking /dev/"+link, os.Symlink("/proc/self/fd"+target, "/dev/"+link))
	}
	// A jailer's pivot_root needs a root that is mounted over the initramfs.
	must("switching root", errors.Join(unix.Chdir("/root"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir(workDir)))
	// Hosts share their mounts, as systemd sets them.
	must("sharing mounts", unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
	must("raising the file limit", unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 16}))
}

func raiseLoopback() {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	must("making a socket", err)
	defer unix.Close(socket)
	request, _ := unix.NewIfreq("lo")
	request.SetUint16(unix.IFF_UP)
	must("raising loopback", unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request))
}

// run returns the job's status as a shell gives it.
func run(job lab.Job, events *reporter) int {
	for _, entry := range job.Env {
		if path, ok := strings.CutPrefix(entry, "PATH="); ok {
			must("setting PATH", os.Setenv("PATH", path))
		}
	}
	var relays sync.WaitGroup
	stdout := events.relay(&relays, func(data []byte) lab.Event { return lab.Event{Stdout: data} })
	stderr := events.relay(&relays, func(data []byte) lab.Event { return lab.Event{Stderr: data} })
	defer func() {
		// What the job left running would hold its output open.
		_ = unix.Kill(-1, unix.SIGKILL)
		stdout.Close()
		stderr.Close()
		relays.Wait()
	}()
	cmd := exec.Command(job.Argv[0], job.Argv[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = job.Env, stdout, stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		fmt.Fprintf(stderr, "lab: %v\n", err)
		return 127
	}
	for { // reaping orphans too
		var status unix.WaitStatus
		if pid, _ := unix.Wait4(-1, &status, 0, nil); pid != cmd.Process.Pid {
			continue
		} else if status.Signaled() {
			return 128 + int(status.Signal())
		}
		return status.ExitStatus()
	}
}

type reporter struct {
	mu      sync.Mutex
	encoder *json.Encoder
}

func (r *reporter) send(event lab.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	must("writing to the host", r.encoder.Encode(event))
}

// relay returns a pipe whose content goes to the host.
func (r *reporter) relay(group *sync.WaitGroup, wrap func([]byte) lab.Event) *os.File {
	in, out, err := os.Pipe()
	must("making a pipe", err)
	group.Go(func() {
		for buf := make([]byte, 16<<10); ; {
			n, err := in.Read(buf)
			if err != nil {
				return
			}
			r.send(wrap(buf[:n]))
		}
	})
	return out
}
