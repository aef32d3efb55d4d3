package guest

import (
	"archive/tar"
	"fmt"
	"hash/maphash"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	maxPath        = 4096
	whiteoutPrefix = ".wh."
)

// tarTypes pairs file types with tar's type flags.
var tarTypes = [...]struct {
	mode uint32
	flag byte
}{
	{unix.S_IFREG, tar.TypeReg}, {unix.S_IFDIR, tar.TypeDir}, {unix.S_IFLNK, tar.TypeSymlink},
	{unix.S_IFCHR, tar.TypeChar}, {unix.S_IFBLK, tar.TypeBlock}, {unix.S_IFIFO, tar.TypeFifo},
}

// checkEntry makes sure that an entry names nothing outside its tree.
func checkEntry(e *wire.Entry) error {
	if !isInside(e.Path) || len(e.Link) > maxPath ||
		e.Size < 0 || e.Size > maxBytes || e.Change > wire.Deleted {
		return fmt.Errorf("%w: a bad entry for %q", wire.ErrProtocol, printable.Text(e.Path))
	}
	return nil
}

func isInside(name string) bool {
	return len(name) <= maxPath && path.Clean(name) == name && !path.IsAbs(name) &&
		name != ".." && !strings.HasPrefix(name, "../") && !strings.Contains(name, "\x00")
}

// walkOrder holds the entries to a sorted walk, parents first, with hard links
// only to earlier entries. Then none lies behind a symlink or replaces another,
// so the tar is safe in any unpacker.
type walkOrder struct {
	dirs []string // those that lead to the last entry
	last string
	// linkable holds a keyed hash of each name, which is 8 bytes however long that is.
	linkable map[uint64]struct{}
	seed     maphash.Seed
}

func newWalkOrder() *walkOrder {
	return &walkOrder{linkable: map[uint64]struct{}{}, seed: maphash.MakeSeed()}
}

func (w *walkOrder) check(e *wire.Entry) error {
	isDir := e.Mode&unix.S_IFMT == unix.S_IFDIR && !e.HardLink && e.Change != wire.Deleted
	parent := path.Dir(e.Path)
	for len(w.dirs) > 0 && w.dirs[len(w.dirs)-1] != parent {
		w.dirs = w.dirs[:len(w.dirs)-1]
	}
	// With this key, a directory's contents sort straight after it.
	key := strings.ReplaceAll(e.Path, "/", "\x00")
	if e.Path == "." {
		key = "\x00"
	}
	_, linked := w.linkable[maphash.String(w.seed, e.Link)]
	if len(w.dirs) == 0 && parent != "." || key <= w.last || e.Path == "." && !isDir || e.HardLink && !linked {
		return fmt.Errorf("%w: %q is out of place", wire.ErrProtocol, printable.Text(e.Path))
	}
	w.last = key
	switch {
	case isDir:
		w.dirs = append(w.dirs, e.Path)
	case e.Change != wire.Deleted:
		w.linkable[maphash.String(w.seed, e.Path)] = struct{}{}
	}
	return nil
}

// toHeader converts an entry. In a layer, a deletion becomes a whiteout.
func toHeader(e *wire.Entry, layer bool) (*tar.Header, error) {
	dir, name := path.Split(e.Path)
	switch {
	case layer && strings.HasPrefix(name, whiteoutPrefix):
		return nil, fmt.Errorf("%q cannot be stored, since in a layer such a name means a deletion: rename it", printable.Text(e.Path))
	case layer && e.Change == wire.Deleted:
		return &tar.Header{Typeflag: tar.TypeReg, Name: dir + whiteoutPrefix + name, Mode: 0o644, ModTime: time.Unix(0, 0)}, nil
	}
	h := &tar.Header{Name: e.Path, Mode: int64(e.Mode & 0o7777), Uid: int(e.UID), Gid: int(e.GID), ModTime: time.Unix(e.ModTime, 0)}
	for _, t := range tarTypes {
		if t.mode == e.Mode&unix.S_IFMT {
			h.Typeflag = t.flag
		}
	}
	switch {
	case h.Typeflag == 0:
		return nil, fmt.Errorf("%w: %q has mode %o", wire.ErrProtocol, printable.Text(e.Path), e.Mode)
	case e.HardLink:
		h.Typeflag, h.Linkname = tar.TypeLink, e.Link
	case h.Typeflag == tar.TypeReg:
		h.Size = e.Size
	case h.Typeflag == tar.TypeDir:
		h.Name += "/"
	case h.Typeflag == tar.TypeSymlink:
		h.Linkname = e.Link
	default:
		h.Devmajor, h.Devminor = int64(e.Major), int64(e.Minor)
	}
	if len(e.Xattrs) > 0 {
		h.PAXRecords = map[string]string{}
	}
	for _, x := range e.Xattrs {
		h.PAXRecords["SCHILY.xattr."+x.Name] = x.Value
	}
	return h, nil
}

func toEntry(h *tar.Header) (*wire.Entry, error) {
	e := &wire.Entry{
		Path: h.Name, Mode: uint32(h.Mode & 0o7777), Link: h.Linkname, ModTime: h.ModTime.Unix(),
		Major: uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	flag := h.Typeflag
	switch flag {
	case tar.TypeLink:
		flag, e.HardLink = tar.TypeReg, true
	case tar.TypeReg, tar.TypeGNUSparse:
		flag, e.Size = tar.TypeReg, h.Size
	}
	for _, t := range tarTypes {
		if t.flag == flag {
			e.Mode |= t.mode
			return e, nil
		}
	}
	return nil, fmt.Errorf("%q has the unknown tar type %q", h.Name, h.Typeflag)
}
