// Package files does the file work of a Dockerfile on the host: it selects
// sources from the build context or an image, and writes them as a layer.
package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
)

// maxLinks is how many symbolic links one path may pass through, as on Linux.
const maxLinks = 40

// Tree is a file tree to copy from or into. Names are clean and absolute, and
// no directory in them is a symbolic link: Resolve sees to that.
type Tree interface {
	Lstat(name string) (Info, error)
	// ReadDir returns the names in a directory, sorted.
	ReadDir(name string) ([]string, error)
	Open(name string) (io.ReadCloser, error)
}

// Info describes a file.
type Info struct {
	// Header has no Name, and is never of a hard link.
	tar.Header
	// Inode is shared by hard links that a copy should keep. It may be nil.
	Inode any
	// Stamp changes whenever the content does. It may be empty.
	Stamp string
}

// IsDir reports whether the file is a directory.
func (i Info) IsDir() bool { return i.Typeflag == tar.TypeDir }

// madeAt dates what has no time of its own, so that the same instruction gives
// the same layer. It is late enough for zip, which refuses times before 1980.
func madeAt() time.Time { return time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC) }

func newDir(owner Owner) Info {
	return Info{Header: tar.Header{Typeflag: tar.TypeDir, Mode: 0o755, Uid: owner.UID, Gid: owner.GID, ModTime: madeAt()}}
}

func missing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// Resolve follows the symbolic links in name as if the tree were the root of
// the file system, so the result never lies outside it. It need not exist.
func Resolve(tree interface{ Lstat(string) (Info, error) }, name string) (string, error) {
	resolved, rest, links := "/", name, 0
	for rest != "" {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(resolved, part)
		info, err := tree.Lstat(next)
		if err != nil && !missing(err) {
			return "", err
		}
		if err != nil || info.Typeflag != tar.TypeSymlink {
			resolved = next
			continue
		}
		if links++; links > maxLinks {
			return "", fmt.Errorf("%s: %w", name, syscall.ELOOP)
		}
		if path.IsAbs(info.Linkname) {
			resolved = "/"
		}
		rest = info.Linkname + "/" + rest
	}
	return resolved, nil
}

// Memory is a tree of files in its root directory, by absolute name. The nil
// Memory is an empty tree.
type Memory map[string]string

// Lstat implements Tree.
func (m Memory) Lstat(name string) (Info, error) {
	if name == "/" {
		return newDir(Owner{}), nil
	}
	data, ok := m[name]
	if !ok {
		return Info{}, fs.ErrNotExist
	}
	return Info{Header: tar.Header{Typeflag: tar.TypeReg, Mode: 0o644, Size: int64(len(data)), ModTime: madeAt()}}, nil
}

// ReadDir implements Tree.
func (m Memory) ReadDir(string) ([]string, error) {
	var names []string
	for _, name := range slices.Sorted(maps.Keys(m)) {
		names = append(names, path.Base(name))
	}
	return names, nil
}

// Open implements Tree.
func (m Memory) Open(name string) (io.ReadCloser, error) {
	data, ok := m[name]
	if !ok {
		return nil, fs.ErrNotExist
	}
	return io.NopCloser(strings.NewReader(data)), nil
}
