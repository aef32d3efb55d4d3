// Package lazyfs shows a template's memory and rootfs through FUSE: to serve
// them before they have been downloaded or put together, and to record which
// pages are read.
package lazyfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrUnavailable means that this user cannot mount FUSE on this machine.
var ErrUnavailable = errkind.ErrNoFUSE

// beforeRead is called before each read is answered. An error fails the read.
type beforeRead func(name string, offset, length int64) error

// mounted is a mount and the files behind it.
type mounted struct {
	dir   string
	files []*os.File
}

// through returns the bundle as a mount at dir shows it. The vmstate and the
// scratch disk are read whole, so they stay plain files.
func through(dir string, bundle snapshotfmt.Bundle) snapshotfmt.Bundle {
	bundle.Memory, bundle.Rootfs = filepath.Join(dir, snapshotfmt.FileMemory), filepath.Join(dir, snapshotfmt.FileRootfs)
	if bundle.Project != "" {
		bundle.Project = filepath.Join(dir, snapshotfmt.FileProject)
	}
	return bundle
}

func mount(dir string, bundle *snapshotfmt.Bundle, before beforeRead) (_ *mounted, err error) {
	m := &mounted{dir: dir}
	defer func() {
		if err != nil {
			m.close()
		}
	}()
	var files []File
	for _, name := range []string{snapshotfmt.FileMemory, snapshotfmt.FileRootfs, snapshotfmt.FileProject} {
		if bundle.Path(name) == "" {
			continue
		}
		f, err := os.Open(bundle.Path(name))
		if err != nil {
			return nil, err
		}
		m.files = append(m.files, f)
		info, err := f.Stat()
		if err != nil {
			return nil, err
		}
		files = append(files, File{name, info.Size(), readFunc(func(buf []byte, offset int64) (int, error) {
			if err := before(name, offset, int64(len(buf))); err != nil {
				return 0, err
			}
			return f.ReadAt(buf, offset)
		})})
	}
	// The kernel's guesses would inflate a recording, and turn into requests to the store.
	if err := mountFiles(dir, snapshotfmt.PageSize, files...); err != nil {
		return nil, err
	}
	return m, nil
}

// File is one that a mount shows.
type File struct {
	Name string
	Size int64
	io.ReaderAt
}

type readFunc func(buf []byte, offset int64) (int, error)

func (read readFunc) ReadAt(buf []byte, offset int64) (int, error) { return read(buf, offset) }

func mountFiles(dir string, readAhead int, files ...File) error {
	if err := errors.Join(Unmount(dir), os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	root := new(fs.Inode)
	opts := mountOptions()
	opts.MaxReadAhead = readAhead
	opts.OnAdd = func(ctx context.Context) {
		for _, f := range files {
			root.AddChild(f.Name, root.NewPersistentInode(ctx, &fileNode{file: f}, fs.StableAttr{}), false)
		}
	}
	if err := mountTree(dir, root, opts); err != nil {
		return fmt.Errorf("%w (%s): install fuse3, and give this user /dev/fuse", ErrUnavailable, strings.TrimSpace(err.Error()))
	}
	return nil
}

// mountTree keeps the FUSE device from child processes. go-fuse does not when
// it mounts without fusermount, and a VMM that held the device would wait for
// ever on a server that had been killed.
func mountTree(dir string, root *fs.Inode, opts *fs.Options) error {
	if opts.DirectMountStrict {
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
	}
	_, err := fs.Mount(dir, root, opts)
	descriptors, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range descriptors {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); target == "/dev/fuse" {
			fd, _ := strconv.Atoi(entry.Name())
			syscall.CloseOnExec(fd)
		}
	}
	return err
}

func mountOptions() *fs.Options {
	forever, root := 365*24*time.Hour, os.Geteuid() == 0
	return &fs.Options{
		EntryTimeout: &forever, AttrTimeout: &forever,
		UID: uint32(os.Geteuid()), GID: uint32(os.Getegid()),
		MountOptions: fuse.MountOptions{
			Name: "sbxkit", FsName: "sbxkit",
			DirectMountStrict: root,
			// A jailed Firecracker has a uid of its own. Other users are kept out
			// by the directory above the mount.
			AllowOther:               root,
			MaxBackground:            64,
			ExplicitDataCacheControl: true,
			DisableXAttrs:            true,
			DisableSplice:            true,
			Logger:                   log.New(io.Discard, "", 0),
		},
	}
}

// Available returns ErrUnavailable if a mount is sure to fail.
func Available() error {
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		return fmt.Errorf("%w (/dev/fuse: %w)", ErrUnavailable, err)
	}
	if os.Geteuid() != 0 && fusermount() == "" {
		return fmt.Errorf("%w: install fuse3", ErrUnavailable)
	}
	return nil
}

func (m *mounted) close() error {
	err := Unmount(m.dir)
	for _, f := range m.files {
		f.Close()
	}
	return err
}

// Unmount detaches whatever is mounted at dir, as after its server was killed,
// and removes dir. It never waits for the server.
func Unmount(dir string) error {
	// A mount point cannot be removed, which is the one test for it that does
	// not go through the mount.
	err := unix.Rmdir(dir)
	if errors.Is(err, unix.EBUSY) {
		if err = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); errors.Is(err, unix.EPERM) {
			if out, failure := exec.Command(fusermount(), "-u", "-z", "--", dir).CombinedOutput(); failure != nil {
				return fmt.Errorf("unmounting %s: %w: %s", dir, failure, strings.TrimSpace(string(out)))
			}
			err = nil
		}
		if err == nil {
			return Unmount(dir)
		}
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("unmounting %s: %w", dir, err)
	}
	return nil
}

func fusermount() string {
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// fileNode is a file that can be read but not written.
type fileNode struct {
	fs.Inode
	file File
}

var (
	_ fs.NodeGetattrer = (*fileNode)(nil)
	_ fs.NodeOpener    = (*fileNode)(nil)
	_ fs.NodeReader    = (*fileNode)(nil)
)

func (n *fileNode) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Mode, out.Nlink, out.Size = 0o644, 1, uint64(n.file.Size)
	return 0
}

// Open allows opening for writing, since QEMU does that with memory, though it
// never writes. The cache is kept so that clones share it.
func (n *fileNode) Open(context.Context, uint32) (fs.FileHandle, uint32, syscall.Errno) {
	return nil, fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH, 0
}

// Read ignores interrupts, since a page fault that gets EINTR is a SIGBUS.
func (n *fileNode) Read(_ context.Context, _ fs.FileHandle, buf []byte, offset int64) (fuse.ReadResult, syscall.Errno) {
	buf = buf[:max(0, min(int64(len(buf)), n.file.Size-offset))]
	if len(buf) == 0 {
		return fuse.ReadResultData(nil), 0
	}
	// A short read is an error too: the kernel would pad it with zeros.
	if _, err := n.file.ReadAt(buf, offset); err != nil {
		return nil, syscall.EIO
	}
	return fuse.ReadResultData(buf), 0
}
