// Package launch holds what the drivers share: starting a process on a
// lifeline, and the sockets and files in a VM's directory.
package launch

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
)

// Start runs cmd in a session of its own, out of reach of a terminal's Ctrl-C,
// ties it to the lifeline and reaps it when it ends.
func Start(cmd *exec.Cmd, files vmm.Files) (pid int, err error) {
	if files.Lifeline == nil || files.Output == nil {
		return 0, errors.New("a VMM needs a lifeline and an output pipe")
	}
	// Standard input is the one descriptor that a jailer leaves open.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = files.Lifeline, files.Output, files.Output
	cmd.Env = environment()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid = true
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	pid = cmd.Process.Pid
	if err = Tie(files.Lifeline, pid); err != nil {
		_ = cmd.Process.Kill()
	}
	go func() { _ = cmd.Wait() }()
	return pid, err
}

// Tie has the kernel kill pid when the last writer of lifeline closes it.
func Tie(lifeline *os.File, pid int) error {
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
