package proc

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// children reaps every process that ends, orphans included, and tells those who
// wait for one. os/exec cannot share a process with such a reaper.
type children struct {
	mu      sync.Mutex
	waiting map[int]chan unix.WaitStatus
}

// reapChildren calls before while those that have ended are still there to be seen.
func reapChildren(before func()) *children {
	c := &children{waiting: map[int]chan unix.WaitStatus{}}
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	// Go would exit on these. They are caught, since children inherit ignored ones.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT, unix.SIGPIPE)
	go func() {
		for range ended {
			before()
			c.reap()
		}
	}()
	return c
}

// reap reports whether any child is still alive.
func (c *children) reap() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return false
		case pid == 0:
			return true
		case c.waiting[pid] != nil:
			c.waiting[pid] <- status
			delete(c.waiting, pid)
		}
	}
}

// start reaps nothing while fork runs.
func (c *children) start(fork func() (int, error)) (int, <-chan unix.WaitStatus, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	pid, err := fork()
	if err != nil {
		return 0, nil, err
	}
	c.waiting[pid] = make(chan unix.WaitStatus, 1)
	return pid, c.waiting[pid], nil
}

// signal signals a started child or its process group, unless the child has
// ended: its id may be another's by then.
func (c *children) signal(pid int, sig unix.Signal, group bool) (running bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waiting[pid] == nil {
		return false
	}
	if group {
		pid = -pid
	}
	_ = unix.Kill(pid, sig) // it may be ending by itself
	return true
}

// killAll ends every other process, and waits a while for them to let go of their files.
func (c *children) killAll() {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		_ = unix.Kill(-1, unix.SIGKILL) // there may be none
		if !c.reap() {
			return
		}
	}
}
