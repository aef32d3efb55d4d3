package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// kernelLog is the one place that says which process was killed for lack of
// memory. A cgroup for each command would say so too, but slow every command.
type kernelLog struct {
	mu  sync.Mutex
	fd  int
	buf []byte // nil until the log is open
}

// WatchMemory notes each kill as it happens, while the victim's family can still be traced.
func (t *Table) WatchMemory() {
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return // without a log, memory is never blamed
	}
	_, _ = unix.Seek(fd, 0, io.SeekEnd) // else the boot's lines are read too
	log := &t.kernelLog
	log.mu.Lock()
	// Filled, so that its pages exist: it is read into when no memory is left, and a
	// fault that fails after the only other process was killed panics the kernel.
	log.fd, log.buf = fd, bytes.Repeat([]byte{' '}, 8<<10)
	log.mu.Unlock()
	go func() {
		for {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1) // a signal only costs a read
			t.readKills()
		}
	}()
}

func (t *Table) readKills() {
	log := &t.kernelLog
	log.mu.Lock()
	defer log.mu.Unlock()
	for log.buf != nil {
		n, err := unix.Read(log.fd, log.buf)
		if errors.Is(err, unix.EPIPE) { // lines were overwritten
			continue
		} else if err != nil {
			return
		}
		if _, rest, ok := bytes.Cut(log.buf[:n], []byte(": Killed process ")); ok {
			number, name, _ := strings.Cut(string(rest), " (")
			name, _, _ = strings.Cut(name, ") total-vm")
			pid, _ := strconv.Atoi(number)
			t.blame(pid, name)
		}
	}
}

// blame marks the process to which the victim belonged, if there is one.
func (t *Table) blame(victim int, name string) {
	family := familyOf(victim)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range slices.Backward(t.all) {
		// If its parent has reaped it already, the best guess is the last command to start before it.
		if slices.Contains(family, p.child) || family == nil && p.Ended == 0 && p.child <= victim {
			p.Exit.OOMKilled = name
			return
		}
	}
}

// familyOf lists a process, its ancestors, and the leaders of their sessions.
func familyOf(pid int) (family []int) {
	for pid > 1 && len(family) < 1024 {
		stat, _ := os.ReadFile(fmt.Sprintf("%s/%d/stat", Procfs, pid))
		var state string
		var parent, group, session int
		if _, err := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &parent, &group, &session); err != nil {
			break
		}
		family, pid = append(family, pid, session), parent
	}
	return family
}
