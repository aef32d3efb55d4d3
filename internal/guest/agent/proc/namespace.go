package proc

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	// Procfs is where the agent mounts its own view of the processes, since /proc
	// may be a namespace's.
	Procfs = "/dev/.sbx/proc"
	// AgentPath leads to the agent's program.
	AgentPath = Procfs + "/1/exe"
	// InitName is the name under which that program must call BecomeInit.
	InitName = "sbxagent-init"

	// reportFD is where BecomeInit writes the errno with which it failed.
	reportFD = 3
)

// namespace is the PID namespace that commands join while an init runs. Mounts
// are shared, so that files are the same to the init, to commands and to the agent.
type namespace struct {
	mu           sync.Mutex
	inner, outer *os.File // nil while there is no init
}

// fork starts a program, and returns its pid for the agent and for other commands.
func (ns *namespace) fork(path string, argv []string, attr *syscall.ProcAttr) (child, pid int, err error) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.inner == nil {
		child, err = syscall.ForkExec(path, argv, attr)
		return child, child, err
	}
	runtime.LockOSThread()
	if err = unix.Setns(int(ns.inner.Fd()), unix.CLONE_NEWPID); err == nil {
		child, err = syscall.ForkExec(path, argv, attr)
	}
	if unix.Setns(int(ns.outer.Fd()), unix.CLONE_NEWPID) == nil {
		runtime.UnlockOSThread() // else the thread ends with its goroutine
	}
	return child, innerPID(child), err
}

func innerPID(child int) int {
	status, _ := os.ReadFile(fmt.Sprintf("%s/%d/status", Procfs, child))
	_, line, _ := strings.Cut(string(status), "\nNSpid:")
	line, _, _ = strings.Cut(line, "\n")
	if pids := strings.Fields(line); len(pids) > 1 {
		child, _ = strconv.Atoi(pids[1])
	}
	return child
}

// forkInit is fork for the first process of a new namespace. Only a member can
// mount its /proc, so the agent's program runs there first.
func (ns *namespace) forkInit(path string, argv []string, attr *syscall.ProcAttr) (child, pid int, err error) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.inner != nil {
		return 0, 0, wire.Invalidf("another command is process 1 already")
	}
	// An init that finds no mount on /run makes one, which would hide the secrets.
	if err := unix.Mount("/run", "/run", "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return 0, 0, fmt.Errorf("mounting /run: %s", err.Error())
	}
	failure, report, err := os.Pipe()
	if err != nil {
		return 0, 0, err
	}
	defer failure.Close()
	user := attr.Sys.Credential
	ids := strings.Trim(fmt.Sprint(slices.Concat([]uint32{user.Uid, user.Gid}, user.Groups)), "[]")
	attr.Sys.Credential, attr.Sys.Cloneflags = nil, unix.CLONE_NEWPID
	attr.Files = append(slices.Clip(attr.Files), report.Fd())
	// By this, init systems know to leave the hardware and the kernel alone.
	attr.Env = lastValues(append([]string{"container=other"}, attr.Env...))
	child, err = syscall.ForkExec(AgentPath, append([]string{InitName, ids, path}, argv...), attr)
	report.Close()
	if err != nil {
		return 0, 0, fmt.Errorf("making a PID namespace (the guest kernel needs CONFIG_PID_NS): %s", err.Error())
	}
	// If it has ended already, leave is called next.
	ns.inner, _ = os.Open(fmt.Sprintf("%s/%d/ns/pid", Procfs, child))
	ns.outer, _ = os.Open(Procfs + "/1/ns/pid")
	if errno, _ := io.ReadAll(failure); len(errno) > 0 {
		ns.close()
		return 0, 0, syscall.Errno(errno[0])
	}
	return child, 1, nil
}

// leave lets commands run again once the init has ended.
func (ns *namespace) leave() {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ns.close()
}

func (ns *namespace) close() {
	_, _ = ns.inner.Close(), ns.outer.Close()
	ns.inner, ns.outer = nil, nil
	if _, err := os.Stat("/proc/self"); err != nil {
		_ = unix.Unmount("/proc", unix.MNT_DETACH) // the init may have done so
	}
}

// BecomeInit runs the program that forkInit named. It returns only on failure.
func BecomeInit(args []string) error {
	err := becomeInit(args[0], args[1], args[2:])
	errno, _ := errors.AsType[syscall.Errno](err)
	_, _ = unix.Write(reportFD, []byte{byte(errno)})
	return err
}

func becomeInit(user, path string, argv []string) error {
	unix.CloseOnExec(reportFD)
	var ids []int
	for field := range strings.FieldsSeq(user) {
		id, _ := strconv.Atoi(field)
		ids = append(ids, id)
	}
	err := errors.Join(
		unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""),
		syscall.Setgroups(ids[2:]), syscall.Setgid(ids[1]), syscall.Setuid(ids[0]),
	)
	if err != nil {
		return err
	}
	return syscall.Exec(path, argv, os.Environ())
}
