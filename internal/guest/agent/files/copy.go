package files

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// CopyTree makes to, which must not exist, a copy of from: with its owners,
// modes, times, attributes and hard links.
func CopyTree(from, to string) error { return copier{}.copy(from, to) }

// copier holds the first copy of each file with several names, by device and inode.
type copier map[[2]uint64]string

func (c copier) copy(from, to string) error {
	var st unix.Stat_t
	if err := unix.Lstat(from, &st); err != nil {
		return &fs.PathError{Op: "stat", Path: from, Err: err}
	}
	kind, inode := st.Mode&unix.S_IFMT, [2]uint64{st.Dev, st.Ino}
	if kind != unix.S_IFDIR && st.Nlink > 1 {
		if first, seen := c[inode]; seen {
			return os.Link(first, to)
		}
		c[inode] = to
	}
	if err := c.create(from, to, &st); err != nil {
		return err
	}
	// As with mv, a user who may not give files away keeps them.
	if err := os.Lchown(to, int(st.Uid), int(st.Gid)); err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	for _, x := range Xattrs(from, "") {
		if !strings.HasPrefix(x.Name, OverlayXattrs) {
			_ = unix.Lsetxattr(to, x.Name, []byte(x.Value), 0) // not every filesystem takes them
		}
	}
	if kind != unix.S_IFLNK {
		if err := unix.Chmod(to, st.Mode&0o7777); err != nil {
			return err
		}
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

func (c copier) create(from, to string, st *unix.Stat_t) error {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return copyFile(from, to)
	case unix.S_IFLNK:
		target, err := os.Readlink(from)
		if err != nil {
			return err
		}
		return os.Symlink(target, to)
	case unix.S_IFDIR:
		entries, err := os.ReadDir(from)
		err = cmp.Or(err, os.Mkdir(to, 0o700))
		for i := 0; err == nil && i < len(entries); i++ {
			err = c.copy(from+"/"+entries[i].Name(), to+"/"+entries[i].Name())
		}
		return err
	}
	return unix.Mknod(to, st.Mode, int(st.Rdev))
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return cmp.Or(err, target.Close())
}
