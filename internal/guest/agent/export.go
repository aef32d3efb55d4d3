package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/files"
	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// maxGenerated bounds a file that must be read whole to learn its size.
const maxGenerated = 32 << 20

func (a *agent) export(c *call, e wire.Export) (wire.Record, error) {
	x := &exporter{call: c, top: e.Path, noData: e.NoData, links: map[[2]uint64]string{}}
	switch e.Scope {
	case wire.ScopeContent:
		return nil, x.content(e.Path)
	case wire.ScopeTree:
		name := filepath.Base(e.Path)
		if name == ".." || name == "/" {
			name = "."
		}
		return nil, x.walk(e.Path, name, "")
	case wire.ScopeRoot:
		tree, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return nil, fmt.Errorf("opening the root: %w", err)
		}
		defer unix.Close(tree)
		x.volumes = a.mounts.volumes
		return nil, x.children(fmt.Sprintf("%s/self/fd/%d", proc.Procfs, tree), "", "", false)
	case wire.ScopeChanges:
		layers, ok := a.mounts.overlayAt(e.Path)
		if !ok {
			return nil, wire.Invalidf("%s has no writable layer: start the sandbox with --project-rw", e.Path)
		}
		return nil, x.changes(layers)
	case wire.ScopeLayer:
		if _, err := a.flush(c, wire.Flush{}); err != nil {
			return nil, err
		}
		return nil, x.changes(a.mounts.root)
	}
	return nil, fmt.Errorf("exporting scope %d: %w", e.Scope, unix.ENOSYS)
}

type exporter struct {
	*call
	top    string // the path that was asked for
	noData bool
	links  map[[2]uint64]string // by device and inode
	// volumes are the mounts that count as part of the root.
	volumes map[string]string
	// In an upper layer, whiteouts are deletions. opaque holds within a directory
	// that hides the lower one.
	overlay bool
	opaque  bool
}

func (x *exporter) changes(layers overlay) error {
	x.overlay = true
	return x.children(layers.upper(), "", layers.lower[0], false)
}

// content reads to the end, since files in /proc do not know their size.
func (x *exporter) content(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(x.Writer(wire.KindData), struct{ io.Reader }{f})
	return err
}

// walk sends path as name. lower is the same place in the layer below, or empty.
func (x *exporter) walk(path, name, lower string) (err error) {
	path = cmp.Or(x.volumes["/"+name], path)
	var st, below unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return &fs.PathError{Op: "reading", Path: path, Err: err}
	}
	entry := wire.Entry{Path: name, Mode: st.Mode, UID: st.Uid, GID: st.Gid, ModTime: st.Mtim.Sec}
	if lower != "" && unix.Lstat(lower, &below) == nil {
		entry.Change = wire.Modified
	}
	kind := st.Mode & unix.S_IFMT
	switch {
	case kind == unix.S_IFSOCK: // meaningless without its server
		return nil
	case x.overlay && kind == unix.S_IFCHR && st.Rdev == 0:
		if entry.Change != wire.Modified {
			return nil
		}
		return x.send(&wire.Entry{Path: name, Change: wire.Deleted})
	}
	opaque := readXattrs(path, &entry)

	if inode := [2]uint64{st.Dev, st.Ino}; kind != unix.S_IFDIR && st.Nlink > 1 {
		if first, seen := x.links[inode]; seen {
			entry.Link, entry.HardLink = first, true
			return x.send(&entry)
		}
		defer func() {
			if err == nil {
				x.links[inode] = name
			}
		}()
	}
	switch kind {
	case unix.S_IFREG:
		if st.Blocks == 0 && !x.noData && isGenerated(path) {
			return x.generated(path, &entry)
		}
		entry.Size = st.Size
		return x.file(path, &entry)
	case unix.S_IFLNK:
		entry.Link, err = os.Readlink(path)
	case unix.S_IFCHR, unix.S_IFBLK:
		entry.Major, entry.Minor = unix.Major(st.Rdev), unix.Minor(st.Rdev)
	}
	if err = errors.Join(err, x.send(&entry)); err != nil || kind != unix.S_IFDIR {
		return err
	}
	if below.Mode&unix.S_IFMT != unix.S_IFDIR {
		lower = ""
	}
	return x.children(path, name, lower, opaque)
}

// children sends a directory's contents in order of name. Where it is opaque,
// each lower file that it hides is a deletion.
func (x *exporter) children(dir, name, lower string, opaque bool) error {
	defer func(outer bool) { x.opaque = outer }(x.opaque)
	x.opaque = x.opaque || opaque
	present := map[string]bool{}
	if x.opaque && lower != "" {
		if err := listNames(lower, present, false); err != nil {
			return err
		}
	}
	if err := listNames(dir, present, true); err != nil {
		return err
	}
	for _, child := range slices.Sorted(maps.Keys(present)) {
		var err error
		switch childName := filepath.Join(name, child); {
		case !present[child]:
			err = x.send(&wire.Entry{Path: childName, Change: wire.Deleted})
		case lower == "":
			err = x.walk(dir+"/"+child, childName, "")
		default:
			err = x.walk(dir+"/"+child, childName, lower+"/"+child)
		}
		// In a running guest, files come and go.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func listNames(dir string, names map[string]bool, mark bool) error {
	children, err := os.ReadDir(dir)
	for _, child := range children {
		names[child.Name()] = mark
	}
	return err
}

func (x *exporter) send(entry *wire.Entry) error { return x.Send(wire.KindEntry, wire.Encode(entry)) }

func (x *exporter) file(path string, entry *wire.Entry) error {
	if x.noData || entry.Size == 0 {
		return x.send(entry)
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := x.send(entry); err != nil {
		return err
	}
	buf := wire.Buffers.Get().(*[wire.Chunk]byte)
	defer wire.Buffers.Put(buf)
	n, err := io.CopyBuffer(x.Writer(wire.KindData), io.LimitReader(f, entry.Size), buf[:])
	if err == nil && n < entry.Size {
		return fmt.Errorf("%s shrank while it was read: try again when nothing writes to it", entry.Path)
	}
	return err
}

// isGenerated reports whether the kernel makes a file's content as it is read,
// as in /proc and /sys, so that its size means nothing.
func isGenerated(path string) bool {
	var system unix.Statfs_t
	return unix.Statfs(path, &system) == nil && system.Blocks == 0 && system.Type != unix.TMPFS_MAGIC && system.Type != unix.RAMFS_MAGIC
}

// generated sends what such a file holds now. In a tree, one that cannot be read
// is empty, since every directory of /proc has some.
func (x *exporter) generated(path string, entry *wire.Entry) error {
	content, err := readGenerated(path)
	if err != nil && path == x.top {
		return err
	}
	entry.Size = int64(len(content))
	if err := x.send(entry); err != nil {
		return err
	}
	_, err = x.Writer(wire.KindData).Write(content)
	return err
}

// readGenerated does not wait for more, as a read of /proc/kmsg would.
func readGenerated(path string) (content []byte, err error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	buf := wire.Buffers.Get().(*[wire.Chunk]byte)
	defer wire.Buffers.Put(buf)
	for len(content) <= maxGenerated {
		n, err := unix.Read(fd, buf[:])
		switch {
		case n == 0 || errors.Is(err, unix.EAGAIN):
			return content, nil
		case err == nil:
			content = append(content, buf[:n]...)
		case !errors.Is(err, unix.EINTR):
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		}
	}
	return nil, wire.Invalidf("%s has no size, and goes on past %d MiB: read it as a stream", path, maxGenerated>>20)
}

// readXattrs fills in the file's own attributes, and reports whether overlayfs marked it opaque.
func readXattrs(path string, entry *wire.Entry) (opaque bool) {
	for _, x := range files.Xattrs(path, "") {
		if name, internal := strings.CutPrefix(x.Name, files.OverlayXattrs); !internal {
			entry.Xattrs = append(entry.Xattrs, x)
		} else if name == "opaque" {
			opaque = x.Value == "y"
		}
	}
	return opaque
}
