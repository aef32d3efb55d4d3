package agent

import (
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

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const overlayXattrs = "trusted.overlay."

func (a *agent) export(c *call) (wire.Record, error) {
	var e wire.Export
	if err := wire.Decode(c.args, &e); err != nil {
		return nil, err
	}
	x := &exporter{call: c, noData: e.NoData, links: map[[2]uint64]string{}}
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
		return nil, x.children(fmt.Sprintf("/proc/self/fd/%d", tree), "", "", false)
	case wire.ScopeChanges:
		layers, ok := a.mounts.overlayAt(e.Path)
		if !ok {
			return nil, invalid("%s has no writable layer: start the sandbox with --project-rw", e.Path)
		}
		return nil, x.changes(layers)
	case wire.ScopeLayer:
		if _, err := a.flush(c); err != nil {
			return nil, err
		}
		return nil, x.changes(a.mounts.root)
	}
	return nil, fmt.Errorf("exporting scope %d: %w", e.Scope, unix.ENOSYS)
}

type exporter struct {
	*call
	noData bool
	links  map[[2]uint64]string // by device and inode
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
	buf := buffers.Get().(*[wire.Chunk]byte)
	defer buffers.Put(buf)
	n, err := io.CopyBuffer(x.Writer(wire.KindData), io.LimitReader(f, entry.Size), buf[:])
	if err == nil && n < entry.Size {
		return fmt.Errorf("%s shrank while it was read: try again when nothing writes to it", entry.Path)
	}
	return err
}

// readXattrs fills in the file's own attributes, and reports whether overlayfs
// marked it opaque. A filesystem without attributes gives none.
func readXattrs(path string, entry *wire.Entry) (opaque bool) {
	if size, _ := unix.Llistxattr(path, nil); size <= 0 {
		return false
	}
	buf := make([]byte, 64<<10)
	size, _ := unix.Llistxattr(path, buf)
	for name := range strings.SplitSeq(string(buf[:max(size, 0)]), "\x00") {
		size, err := unix.Lgetxattr(path, name, buf)
		switch {
		case err != nil:
		case name == overlayXattrs+"opaque":
			opaque = string(buf[:size]) == "y"
		case !strings.HasPrefix(name, overlayXattrs):
			entry.Xattrs = append(entry.Xattrs, wire.Xattr{Name: name, Value: string(buf[:size])})
		}
	}
	return opaque
}
