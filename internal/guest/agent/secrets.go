package agent

import (
	"runtime"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// secrets keeps the files that came under a seal from being freed unwiped: the
// kernel does not clear a page when its file is deleted.
type secrets struct {
	mu    sync.Mutex
	files []int // O_PATH descriptors, which are in no program's way
}

// prepareSealed is prepare with the plain text in just one buffer, which it clears.
func (a *agent) prepareSealed(c *call) (wire.Record, error) {
	plain, err := unseal(c)
	clearStack()
	if err != nil {
		return nil, err
	}
	defer clear(plain)
	var p wire.Prepare
	if err := wire.Decode(plain, &p); err != nil {
		return nil, err
	}
	// What this request replaces waits for the next: a program may be opening it now.
	a.secrets.wipe()
	defer a.secrets.watch(p.Files)
	return a.prepare(c, p)
}

func unseal(c *call) ([]byte, error) {
	clearStack() // grows it now, so that it is not copied with a key on it
	var host wire.SealKey
	if err := wire.Decode(c.args, &host); err != nil {
		return nil, err
	}
	random := make([]byte, wire.SealKeySize)
	if _, err := unix.Getrandom(random, 0); err != nil {
		return nil, err
	}
	seal, err := wire.NewSeal(random)
	if err != nil {
		return nil, err
	}
	defer seal.Forget()
	if err := c.Send(wire.KindData, seal.Public()); err != nil {
		return nil, err
	}
	message, err := c.Expect(wire.KindData)
	if err != nil {
		return nil, err
	}
	return message, seal.Apply(host.Public, message)
}

// clearStack overwrites what the caller's earlier calls left below its frame.
//
//go:noinline
func clearStack() {
	var below [8 << 10]byte
	runtime.KeepAlive(&below)
}

func (s *secrets) watch(files []wire.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range files {
		fd, err := unix.Open(f.Path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			continue // it was not written
		}
		var fs unix.Statfs_t
		if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
			_ = unix.Close(fd)
			continue
		}
		s.files = append(s.files, fd)
	}
}

// wipe zeroes and lets go of the files that are deleted and that no program has open.
func (s *secrets) wipe() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files = slices.DeleteFunc(s.files, func(fd int) bool { return zeroIfUnused(fd) && unix.Close(fd) == nil })
}

func zeroIfUnused(path int) bool {
	var stat unix.Stat_t
	if unix.Fstat(path, &stat) != nil || stat.Nlink > 0 {
		return false
	}
	fd, err := unix.Open(proc.Procfs+"/self/fd/"+strconv.Itoa(path), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	// Only a file's sole user gets a write lease.
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_WRLCK); err == unix.EAGAIN {
		return false
	}
	_, err = unix.Pwrite(fd, make([]byte, min(stat.Size, wire.MaxMessage)), 0)
	return err == nil
}
