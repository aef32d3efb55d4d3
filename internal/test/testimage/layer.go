package testimage

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"time"
)

// Entry is a member of a tar archive.
type Entry struct {
	tar.Header
	Content string
}

func entry(kind byte, name string, mode int64) Entry {
	return Entry{Header: tar.Header{Typeflag: kind, Name: name, Mode: mode, ModTime: time.Unix(1_700_000_000, 0), Format: tar.FormatPAX}}
}

// File is a regular file of mode 0644.
func File(name, content string) Entry {
	e := entry(tar.TypeReg, name, 0o644)
	e.Content = content
	return e
}

// Dir is a directory of mode 0755.
func Dir(name string) Entry { return entry(tar.TypeDir, name+"/", 0o755) }

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	e := entry(tar.TypeSymlink, name, 0o777)
	e.Linkname = target
	return e
}

// HardLink is another name for target.
func HardLink(name, target string) Entry {
	e := entry(tar.TypeLink, name, 0o644)
	e.Linkname = target
	return e
}

// Special is a FIFO or a device, as kind says.
func Special(name string, kind byte, major, minor int64) Entry {
	e := entry(kind, name, 0o644)
	e.Devmajor, e.Devminor, e.Format = major, minor, tar.FormatUnknown
	return e
}

// WithMode sets the permissions, with setuid, setgid and sticky as chmod has them.
func (e Entry) WithMode(mode int64) Entry {
	e.Mode = mode
	return e
}

// WithOwner sets the owner.
func (e Entry) WithOwner(uid, gid int) Entry {
	e.Uid, e.Gid = uid, gid
	return e
}

// WithTime sets the modification time.
func (e Entry) WithTime(t time.Time) Entry {
	e.ModTime = t
	return e
}

// WithXattr adds an extended attribute.
func (e Entry) WithXattr(name, value string) Entry {
	records := map[string]string{"SCHILY.xattr." + name: value}
	maps.Copy(records, e.PAXRecords)
	e.PAXRecords = records
	return e
}

// Layer is a layer's bytes. It is a rootfs.Layer.
type Layer []byte

// Open reads the layer.
func (l Layer) Open() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(l)), nil }

// Fataler is a testing.TB, or a property test's equivalent.
type Fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

// Tar returns an uncompressed layer.
func Tar(t Fataler, entries ...Entry) Layer {
	t.Helper()
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, e := range entries {
		e.Size = int64(len(e.Content))
		err := w.WriteHeader(&e.Header)
		if err == nil {
			_, err = io.WriteString(w, e.Content)
		}
		if err != nil {
			t.Fatalf("archiving %q: %v", e.Name, err)
		}
	}
	if err := w.Close(); err != nil {
		t.Fatalf("archiving: %v", err)
	}
	return buf.Bytes()
}
