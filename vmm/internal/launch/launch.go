// Package launch holds what the drivers share: starting a process on a
// lifeline, and the sockets and files in a VM's directory.
package launch

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
)

// Start runs cmd as Spawn does, tied to the lifeline.
func Start(cmd *exec.Cmd, files vmm.Files) (pid int, err error) {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = files.Lifeline, files.Output, files.Output
	if pid, err = Spawn(cmd); err != nil {
		return 0, err
	}
	if err := tie(files.Lifeline, pid); err != nil {
		_ = cmd.Process.Kill()
		return 0, err
	}
	return pid, nil
}

// Spawn runs cmd in a session of its own, out of reach of a terminal's Ctrl-C,
// and reaps it when it ends.
func Spawn(cmd *exec.Cmd) (pid int, err error) {
	cmd.Env = environment()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid = true
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() { _ = cmd.Wait() }()
	return cmd.Process.Pid, nil
}

// OnOwnThread runs f on a thread that ends with it, so f may change what
// belongs to a thread: its namespaces, its seccomp filter.
func OnOwnThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread never ends, and /proc/self shows its state as the
		// process's. While it is held here, the next goroutine gets another.
		defer runtime.UnlockOSThread()
		result <- OnOwnThread(f)
	}()
	return <-result
}

// tie has the kernel kill pid when the last writer of lifeline closes it.
func tie(lifeline *os.File, pid int) error {
	fd := lifeline.Fd()
	for _, op := range [][2]int{{unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETOWN, pid}, {unix.F_SETFL, unix.O_ASYNC}} {
		if _, err := unix.FcntlInt(fd, op[0], op[1]); err != nil {
			return fmt.Errorf("arming the VMM's lifeline: %w", err)
		}
	}
	// No signal comes for a writer that has already gone.
	poll := []unix.PollFd{{Fd: int32(fd)}}
	if n, _ := unix.Poll(poll, 0); n > 0 {
		return errors.New("the VM's owner ended before its VMM had started")
	}
	return nil
}

// environment keeps the caller's credentials from a process that a guest may subvert.
func environment() []string {
	env := []string{}
	for _, name := range []string{"PATH", "LD_LIBRARY_PATH"} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}
