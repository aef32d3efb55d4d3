package project

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

const (
	dirFlags    = unix.O_DIRECTORY
	subdirFlags = unix.O_DIRECTORY | unix.O_NOFOLLOW
	// Not blocking, in case a FIFO has taken the file's place.
	fileFlags = unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY
)

// entry is what stat says of a file that is not ignored.
type entry struct {
	name         string
	id           fileID
	mode         uint32
	size         int64
	mtime, ctime int64   // Unix nanoseconds
	children     []entry // sorted by name
}

type fileID struct{ device, inode uint64 }

func newEntry(name string, st *unix.Stat_t) entry {
	return entry{name: name, id: fileID{st.Dev, st.Ino}, mode: st.Mode, size: st.Size, mtime: st.Mtim.Nano(), ctime: st.Ctim.Nano()}
}

func (e *entry) kind() uint32 { return e.mode & unix.S_IFMT }

// openAt opens name in dir, or an absolute name if dir is nil, for reading.
func openAt(dir *os.File, name string, flags int) (*os.File, error) {
	base, path := unix.AT_FDCWD, name
	if dir != nil {
		base, path = int(dir.Fd()), dir.Name()+"/"+name
	}
	for {
		fd, err := unix.Openat(base, name, flags|unix.O_RDONLY|unix.O_CLOEXEC, 0)
		switch {
		case err == nil:
			return os.NewFile(uintptr(fd), path), nil
		case dir != nil && errors.Is(err, fs.ErrPermission):
			return nil, fmt.Errorf("%q: %w: make it readable, or list it in %s", path, err, IgnoreFile)
		case !errors.Is(err, unix.EINTR):
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// scanner walks a tree on all cores, since a restore waits for it.
type scanner struct {
	ctx          context.Context
	group        *errgroup.Group
	excluded     []fileID
	files, bytes atomic.Int64
}

func scan(ctx context.Context, root *os.File, exclude []string) (*entry, error) {
	s := &scanner{}
	s.group, s.ctx = errgroup.WithContext(ctx)
	s.group.SetLimit(runtime.GOMAXPROCS(0))
	var st unix.Stat_t
	for _, path := range exclude {
		if unix.Stat(path, &st) == nil {
			s.excluded = append(s.excluded, newEntry("", &st).id)
		}
	}
	if err := unix.Fstat(int(root.Fd()), &st); err != nil {
		return nil, err
	}
	tree := newEntry(".", &st)
	dir, err := openAt(root, ".", dirFlags)
	if err != nil {
		return nil, err
	}
	s.group.Go(func() error { return s.scanDir(dir, &tree, nil, nil) })
	return &tree, s.group.Wait()
}

// scanDir fills in parent's children, and closes dir.
func (s *scanner) scanDir(dir *os.File, parent *entry, path []string, rules ruleset) error {
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	slices.Sort(names)
	if _, found := slices.BinarySearch(names, IgnoreFile); found {
		if rules, err = rules.withFile(dir, len(path)); err != nil {
			return err
		}
	}
	if parent.children, err = s.statAll(dir, names, path, rules); err != nil {
		return err
	}
	for i := range parent.children {
		child := &parent.children[i]
		if child.kind() != unix.S_IFDIR {
			continue
		}
		sub, err := openAt(dir, child.name, subdirFlags)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if child.id.device != parent.id.device && isKernelFS(sub) {
			sub.Close()
			continue
		}
		descend := func() error { return s.scanDir(sub, child, append(slices.Clip(path), child.name), rules) }
		if !s.group.TryGo(descend) {
			if err := descend(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *scanner) statAll(dir *os.File, names, path []string, rules ruleset) ([]entry, error) {
	length := 0
	for _, name := range path {
		length += len(name) + 1
	}
	path = append(slices.Clip(path), "")
	entries, fd := make([]entry, 0, len(names)), int(dir.Fd())
	var bytes int64
	for _, name := range names {
		path[len(path)-1] = name
		var st unix.Stat_t
		err := unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW)
		e := newEntry(name, &st)
		switch kind := e.kind(); {
		case errors.Is(err, fs.ErrNotExist), rules.ignores(path, kind == unix.S_IFDIR):
		case err != nil:
			return nil, &fs.PathError{Op: "stat", Path: dir.Name() + "/" + name, Err: err}
		case length+len(name) > maxPath:
			return nil, fmt.Errorf("a path under %q is longer than %d bytes: list it in %s", path[0], maxPath, IgnoreFile)
		case kind == unix.S_IFREG, kind == unix.S_IFLNK, kind == unix.S_IFDIR && !slices.Contains(s.excluded, e.id):
			entries, bytes = append(entries, e), bytes+min(e.size, MaxBytes+1)
		}
	}
	if s.files.Add(int64(len(entries))) > MaxFiles || s.bytes.Add(bytes) > MaxBytes {
		return nil, fmt.Errorf("it is over the limit of %d files or %s: list what the sandbox does not need in %s",
			MaxFiles, units.FormatSize(MaxBytes), IgnoreFile)
	}
	return entries, s.ctx.Err()
}

// isKernelFS is true of /proc and /sys, whose files are not files.
func isKernelFS(dir *os.File) bool {
	var st unix.Statfs_t
	return unix.Fstatfs(int(dir.Fd()), &st) == nil && (st.Type == unix.PROC_SUPER_MAGIC || st.Type == unix.SYSFS_MAGIC)
}

// stamp sums up the tree, so that any later change to it changes the sum. That
// holds only if it is settled: a file that changed within a clock tick of the
// scan could change again and keep its dates.
func (e *entry) stamp(scanned time.Time) (sum string, settled bool) {
	hash := sha256.New()
	settled = true
	var buf []byte
	var visit func(*entry)
	visit = func(e *entry) {
		buf = append(append(buf[:0], e.name...), 0)
		fields := []uint64{uint64(e.mode), uint64(len(e.children)), e.id.device, e.id.inode, uint64(e.size), uint64(e.mtime), uint64(e.ctime)}
		if e.kind() == unix.S_IFDIR {
			fields = fields[:2] // ignored files move its dates too
		} else if scanned.Sub(time.Unix(0, e.ctime)) < clockTick(e.ctime) {
			settled = false
		}
		for _, field := range fields {
			buf = binary.LittleEndian.AppendUint64(buf, field)
		}
		hash.Write(buf)
		for i := range e.children {
			visit(&e.children[i])
		}
	}
	visit(e)
	return hex.EncodeToString(hash.Sum(nil)), settled
}

func clockTick(timestamp int64) time.Duration {
	if timestamp%int64(time.Second) == 0 {
		return 2 * time.Second // a filesystem that keeps no fractions
	}
	return 20 * time.Millisecond
}
