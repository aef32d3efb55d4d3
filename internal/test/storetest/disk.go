package storetest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
)

const diskProcess = "storetest-disk"

func init() {
	reexec.Register(diskProcess, func() int {
		if err := unix.Mount("tmpfs", os.Args[1], "tmpfs", 0, "size="+os.Args[2]); err != nil {
			return 1
		}
		fmt.Print("mounted")
		_, _ = io.Copy(io.Discard, os.Stdin) // until the test ends
		return 0
	})
}

// Disk is a directory that can run out of space.
type Disk struct {
	Dir string
	// Small is false where user namespaces are not allowed. Dir is then an
	// ordinary directory, which must not be filled.
	Small bool
}

// NewDisk mounts a tmpfs of size bytes, in a namespace so that it needs no root.
func NewDisk(t testing.TB, size int64) Disk {
	dir := t.TempDir()
	holder := reexec.Command(diskProcess, dir, fmt.Sprint(size))
	holder.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	stdin, err := holder.StdinPipe()
	fatal.If(t, err)
	stdout, err := holder.StdoutPipe()
	fatal.If(t, err)
	if err = holder.Start(); err == nil {
		t.Cleanup(func() {
			stdin.Close()
			_ = holder.Wait() // a failure to mount has been reported
		})
		_, err = stdout.Read(make([]byte, 1))
	}
	if err != nil {
		t.Logf("no disk will be filled: mounting a tmpfs in a user namespace: %v", err)
		return Disk{Dir: dir}
	}
	return Disk{Dir: fmt.Sprintf("/proc/%d/root%s", holder.Process.Pid, dir), Small: true}
}

// Fill leaves only so many bytes free, until empty is called.
func (d Disk) Fill(t testing.TB, free int64) (empty func()) {
	var stat unix.Statfs_t
	fatal.If(t, unix.Statfs(d.Dir, &stat))
	filler, err := os.Create(filepath.Join(d.Dir, "filler"))
	fatal.If(t, err)
	defer filler.Close()
	fatal.If(t, unix.Fallocate(int(filler.Fd()), 0, 0, max(1, int64(stat.Bavail)*stat.Bsize-free)))
	// Removing it is not enough while another test's new process still has it open.
	return func() { fatal.If(t, errors.Join(os.Truncate(filler.Name(), 0), os.Remove(filler.Name()))) }
}
