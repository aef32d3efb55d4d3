package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// settled is how old a change must be before timestamps are trusted to show
// the next one: two writes within a tick of the clock leave equal times.
const settled = 2 * time.Second

// Dir is a directory of the host as a Tree. Its files belong to root, as in a
// Docker build context. The kernel keeps every access inside the directory,
// even if a link is swapped in meanwhile.
type Dir struct{ root *os.Root }

// OpenDir opens the directory at path.
func OpenDir(path string) (*Dir, error) {
	root, err := os.OpenRoot(path)
	if err != nil {
		return nil, err
	}
	return &Dir{root}, nil
}

// Close releases the directory.
func (d *Dir) Close() error { return d.root.Close() }

// Lstat implements Tree. Sockets cannot be stored, so they do not exist.
func (d *Dir) Lstat(name string) (Info, error) {
	stat, err := d.root.Lstat("." + name)
	if err != nil {
		return Info{}, err
	}
	sys := stat.Sys().(*syscall.Stat_t)
	info := Info{Header: tar.Header{Mode: int64(sys.Mode & 0o7777), ModTime: stat.ModTime()}}
	switch stat.Mode().Type() {
	case 0:
		info.Typeflag, info.Size = tar.TypeReg, stat.Size()
		if sys.Nlink > 1 {
			info.Inode = [2]uint64{sys.Dev, sys.Ino}
		}
		if time.Since(time.Unix(sys.Ctim.Unix())) > settled {
			info.Stamp = fmt.Sprintf("%x.%x.%x.%x.%x", sys.Dev, sys.Ino, sys.Size, sys.Mtim.Nano(), sys.Ctim.Nano())
		}
	case fs.ModeDir:
		info.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		info.Typeflag = tar.TypeSymlink
		info.Linkname, err = d.root.Readlink("." + name)
	case fs.ModeNamedPipe:
		info.Typeflag = tar.TypeFifo
	case fs.ModeSocket:
		err = fs.ErrNotExist
	default:
		err = fmt.Errorf("%s is a device: add it to .dockerignore", name[1:])
	}
	if info.Typeflag == tar.TypeReg || info.Typeflag == tar.TypeDir {
		info.PAXRecords, err = d.attributes(name)
	}
	return info, err
}

// attributes returns a file's capabilities and user attributes as tar records.
// The others, such as its SELinux label, mean something only on this host.
func (d *Dir) attributes(name string) (records map[string]string, err error) {
	// Few files have any, and this look opens nothing. Only names are taken from it.
	path := d.root.Name() + name
	size, _ := unix.Llistxattr(path, nil)
	if size <= 0 {
		return nil, nil
	}
	list := make([]byte, size)
	_, _ = unix.Llistxattr(path, list) // on failure the list stays empty
	for key := range strings.SplitSeq(string(list), "\x00") {
		if key != "security.capability" && !strings.HasPrefix(key, "user.") {
			continue
		}
		value, err := d.attribute(name, key)
		if errors.Is(err, fs.ErrPermission) { // it may be ignored; if not, reading it fails
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		if records == nil {
			records = map[string]string{}
		}
		records["SCHILY.xattr."+key] = value
	}
	return records, nil
}

func (d *Dir) attribute(name, key string) (string, error) {
	file, err := d.root.OpenFile("."+name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	value := make([]byte, 64<<10) // the most that Linux allows
	size, err := unix.Fgetxattr(int(file.Fd()), key, value)
	if err != nil {
		return "", &fs.PathError{Op: "reading " + key + " of", Path: name[1:], Err: err}
	}
	return string(value[:size]), nil
}

// ReadDir implements Tree.
func (d *Dir) ReadDir(name string) ([]string, error) {
	dir, err := d.root.OpenFile("."+name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// Open implements Tree.
func (d *Dir) Open(name string) (io.ReadCloser, error) {
	// Without O_NONBLOCK, a FIFO put in the file's place would block for ever.
	return d.root.OpenFile("."+name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}
