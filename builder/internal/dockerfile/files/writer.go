package files

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs"
)

// Writer writes a layer that is to lie on top of a base tree. It follows the
// base's links itself, so that the layer means the same to every unpacker.
type Writer struct {
	tar     *tar.Writer
	base    Tree
	written map[string]Info
	// nameBytes is what the names and links in written take.
	nameBytes int
	// chmod, if set, applies to what is copied, and dirMode to the directories made on the way.
	chmod   Chmod
	dirMode int64
	// extracting lets a file replace a directory, and a directory a file, as tar does.
	extracting bool
	// Owner, if set, owns all that is written.
	Owner *Owner
	// DirTime, if set, is the time of the directories made on the way.
	DirTime time.Time
	// Warn, if set, is told of what is likely a mistake.
	Warn func(string)
}

// NewWriter returns a Writer of a tar stream to w.
func NewWriter(w io.Writer, base Tree) *Writer {
	return &Writer{tar: tar.NewWriter(w), base: base, written: map[string]Info{}, dirMode: 0o755}
}

// SetChmod applies --chmod to what is copied. As in Docker, an octal mode is also
// that of the directories made on the way, and no mode applies to an archive's files.
func (w *Writer) SetChmod(spec string) (err error) {
	if octal, err := strconv.ParseUint(spec, 8, 12); err == nil {
		w.dirMode = int64(octal)
	}
	w.chmod, err = ParseChmod(spec)
	return err
}

// Close ends the stream.
func (w *Writer) Close() error { return w.tar.Close() }

// Lstat describes a file of the base with the layer so far on top.
func (w *Writer) Lstat(name string) (Info, error) {
	if info, ok := w.written[name]; ok {
		return info, nil
	}
	return w.base.Lstat(name)
}

// MkdirAll makes dir and its missing parents, and returns its resolved name.
func (w *Writer) MkdirAll(dir string) (string, error) {
	resolved, err := Resolve(w, dir)
	if err != nil {
		return "", err
	}
	info, err := w.Lstat(resolved)
	switch {
	case err == nil && !info.IsDir():
		return "", fmt.Errorf("%s exists in the image and is not a directory", dir)
	case !missing(err):
		return resolved, err
	}
	if _, err := w.MkdirAll(path.Dir(resolved)); err != nil {
		return "", err
	}
	made := newDir(Owner{})
	if made.Mode = w.dirMode; !w.DirTime.IsZero() {
		made.ModTime = w.DirTime
	}
	return resolved, w.writeHeader(resolved, made)
}

// Copy writes sources to dest by the rules of COPY: a directory gives its
// content, and a file goes into dest if that is a directory or ends in a slash.
func (w *Writer) Copy(ctx context.Context, sources []Source, dest string) error {
	for _, source := range sources {
		var err error
		if source.Entries[0].IsDir() {
			err = w.copyDir(ctx, source, dest)
		} else {
			err = w.copyFile(ctx, source, dest, len(sources) == 1)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Mirror writes source at dest, and unlike Copy keeps a directory's own mode and owner.
func (w *Writer) Mirror(ctx context.Context, source Source, dest string) error {
	if root := source.Entries[0]; root.IsDir() {
		if _, err := w.put(dest, root.Info); err != nil {
			return err
		}
	}
	return w.Copy(ctx, []Source{source}, dest)
}

func (w *Writer) copyFile(ctx context.Context, source Source, dest string, alone bool) error {
	if source.Unpack {
		if unpacked, err := w.unpack(ctx, source, dest); unpacked || err != nil {
			return err
		}
	}
	target, err := Resolve(w, dest)
	if err != nil {
		return err
	}
	if info, err := w.Lstat(target); strings.HasSuffix(dest, "/") || err == nil && info.IsDir() {
		target = path.Join(target, path.Base(source.Name))
	} else if !alone && w.Warn != nil {
		w.Warn(fmt.Sprintf("several sources go to the one file %s, which keeps only the last: for a directory, write %[1]s/", dest))
		w.Warn = nil
	}
	_, err = w.putEntry(target, source.Open, source.Entries[0])
	return err
}

func (w *Writer) copyDir(ctx context.Context, source Source, dest string) error {
	dir, err := Resolve(w, dest)
	if err != nil {
		return err
	}
	if _, err := w.Lstat(dir); missing(err) {
		_, err = w.put(dir, newDir(Owner{}))
		if err != nil {
			return err
		}
	} else if _, err := w.MkdirAll(dir); err != nil {
		return err
	}
	first := map[any]string{}
	for _, entry := range source.Entries[1:] {
		if err := ctx.Err(); err != nil {
			return err
		}
		if name, linked := first[entry.Inode]; linked {
			entry.Typeflag, entry.Linkname, entry.Size = tar.TypeLink, name[1:], 0
		}
		name, err := w.putEntry(path.Join(dir, entry.Relative), source.Open, entry)
		if err != nil {
			return err
		}
		if entry.Inode != nil && entry.Typeflag == tar.TypeReg {
			first[entry.Inode] = name
		}
	}
	return nil
}

func (w *Writer) putEntry(target string, open Opener, entry Entry) (string, error) {
	name, err := w.put(target, entry.Info)
	if err == nil && entry.Typeflag == tar.TypeReg {
		_, err = copyContent(w.tar, open, entry)
	}
	return name, err
}

// put writes the header of a copied file, and returns its resolved name.
func (w *Writer) put(target string, info Info) (string, error) {
	parent, err := w.MkdirAll(path.Dir(target))
	if err != nil {
		return "", err
	}
	name := path.Join(parent, path.Base(target))
	old, err := w.Lstat(name)
	switch {
	case missing(err):
	case err != nil:
		return "", err
	case w.extracting && old.Typeflag != tar.TypeSymlink:
	case old.IsDir() && !info.IsDir():
		return "", fmt.Errorf("%s is a directory in the image, and a file cannot replace it", target)
	case info.IsDir() && !old.IsDir():
		// Copying a bin directory over /bin -> usr/bin must not break the link.
		return w.MkdirAll(name)
	}
	if w.chmod != nil && info.Typeflag != tar.TypeSymlink {
		info.Mode = w.chmod(info)
	}
	return name, w.writeHeader(name, info)
}

func (w *Writer) writeHeader(name string, info Info) error {
	if strings.HasPrefix(path.Base(name), ".wh.") {
		return fmt.Errorf("%s cannot be stored: in a layer, a name that starts with .wh. deletes a file", name)
	}
	switch w.nameBytes += len(name) + len(info.Linkname); {
	case len(w.written) >= rootfs.MaxFiles:
		return fmt.Errorf("the layer is %w of %d files", rootfs.ErrLimit, rootfs.MaxFiles)
	case w.nameBytes > rootfs.MaxMetadata:
		return fmt.Errorf("the layer is %w of %s of paths", rootfs.ErrLimit, units.FormatSize(rootfs.MaxMetadata))
	}
	header := info.Header
	header.Name, header.Format = name[1:], tar.FormatPAX
	if info.IsDir() {
		header.Name += "/"
	}
	if w.Owner != nil {
		header.Uid, header.Gid = w.Owner.UID, w.Owner.GID
	}
	w.written[name] = Info{Header: tar.Header{Typeflag: info.Typeflag, Linkname: info.Linkname}}
	return w.tar.WriteHeader(&header)
}

// portable returns what a layer keeps of a header read from elsewhere.
func portable(h *tar.Header) tar.Header {
	kept := tar.Header{
		Typeflag: h.Typeflag, Linkname: h.Linkname, Mode: h.Mode & 0o7777, Uid: h.Uid, Gid: h.Gid,
		ModTime: h.ModTime, Devmajor: h.Devmajor, Devminor: h.Devminor,
	}
	if h.Typeflag == tar.TypeGNUSparse || h.Typeflag == tar.TypeCont {
		kept.Typeflag = tar.TypeReg
	}
	if kept.Typeflag == tar.TypeReg {
		kept.Size = h.Size
	}
	for key, value := range h.PAXRecords {
		if strings.HasPrefix(key, "SCHILY.xattr.") {
			if kept.PAXRecords == nil {
				kept.PAXRecords = map[string]string{}
			}
			kept.PAXRecords[key] = value
		}
	}
	return kept
}
