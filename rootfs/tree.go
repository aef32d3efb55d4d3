package rootfs

import (
	"context"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// Tree is a flattened image to read from, safe for concurrent use.
//
// It works as an fs.FS, and takes absolute names too. Symlinks resolve inside
// the image. The Sys method of a FileInfo gives a *tar.Header, with the owner,
// device number and extended attributes, which tar.FileInfoHeader carries over.
type Tree struct {
	root  *ext4.Node
	store *ext4.Writer
	spool io.Closer
}

var _ interface {
	fs.ReadDirFS
	fs.ReadLinkFS
	fs.StatFS
} = (*Tree)(nil)

// Load flattens layers. Their contents go into one nameless file in spoolDir.
func Load(ctx context.Context, spoolDir string, layers []Layer) (*Tree, error) {
	spool, err := atomicfile.Create(spoolDir)
	if err != nil {
		return nil, err
	}
	spool.Abandon()
	store, err := ext4.NewWriter(spool.File, ext4.Options{})
	f := newFlattener(store, Options{})
	if err == nil {
		err = f.flatten(ctx, layers)
	}
	if err == nil {
		_, err = store.Open(nil) // flushes, so that readers never have to
	}
	if err != nil {
		spool.Close()
		return nil, err
	}
	return &Tree{root: f.root, store: store, spool: spool}, nil
}

// Close frees the tree's disk space.
func (t *Tree) Close() error { return t.spool.Close() }

func (t *Tree) find(op, name string, walk func(*ext4.Node, string, *int64) (trail, error)) (trail, error) {
	found, err := walk(t.root, name, new(int64))
	if err == nil && found.node() == nil {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, &fs.PathError{Op: op, Path: name, Err: err}
	}
	return found, nil
}

// Resolve returns the absolute path, with no symlink in it, of an existing file.
func (t *Tree) Resolve(name string) (string, error) {
	found, err := t.find("resolve", name, resolve)
	if err != nil {
		return "", err
	}
	return found.String(), nil
}

// Stat describes a file, or what it points to if it is a symlink.
func (t *Tree) Stat(name string) (fs.FileInfo, error) {
	found, err := t.find("stat", name, resolve)
	if err != nil {
		return nil, err
	}
	return infoOf(name, found.node()), nil
}

// Lstat describes a file, even if it is a symlink.
func (t *Tree) Lstat(name string) (fs.FileInfo, error) {
	found, err := t.find("lstat", name, locate)
	if err != nil {
		return nil, err
	}
	return infoOf(name, found.node()), nil
}

// ReadLink returns a symlink's target.
func (t *Tree) ReadLink(name string) (string, error) {
	found, err := t.find("readlink", name, locate)
	if err != nil {
		return "", err
	}
	if found.node().Mode.Type() != fs.ModeSymlink {
		return "", &fs.PathError{Op: "readlink", Path: name, Err: fs.ErrInvalid}
	}
	return found.node().Target, nil
}

// Identity returns a map key that the hard links to one file share, or nil if
// name does not exist.
func (t *Tree) Identity(name string) any {
	found, err := t.find("lstat", name, locate)
	if err != nil {
		return nil
	}
	return found.node()
}

// ReadDir lists a directory, sorted by name.
func (t *Tree) ReadDir(name string) ([]fs.DirEntry, error) {
	f, err := t.open(name)
	if err != nil {
		return nil, err
	}
	return f.ReadDir(-1)
}

// Open opens a file or a directory. Devices and FIFOs read as empty.
func (t *Tree) Open(name string) (fs.File, error) {
	f, err := t.open(name)
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (t *Tree) open(name string) (*openFile, error) {
	found, err := t.find("open", name, resolve)
	if err != nil {
		return nil, err
	}
	node := found.node()
	content, err := t.store.Open(node.Content)
	if err != nil {
		return nil, err
	}
	return &openFile{SectionReader: content, name: name, node: node, unread: slices.Sorted(maps.Keys(node.Children))}, nil
}

type openFile struct {
	*io.SectionReader
	name   string
	node   *ext4.Node
	unread []string // of a directory
}

func (f *openFile) Stat() (fs.FileInfo, error) { return infoOf(f.name, f.node), nil }

func (f *openFile) Close() error { return nil }

func (f *openFile) Read(p []byte) (int, error) {
	if f.node.Mode.IsDir() {
		return 0, &fs.PathError{Op: "read", Path: f.name, Err: syscall.EISDIR}
	}
	return f.SectionReader.Read(p)
}

func (f *openFile) ReadDir(n int) ([]fs.DirEntry, error) {
	switch {
	case !f.node.Mode.IsDir():
		return nil, &fs.PathError{Op: "readdir", Path: f.name, Err: syscall.ENOTDIR}
	case n > 0 && len(f.unread) == 0:
		return nil, io.EOF
	case n <= 0 || n > len(f.unread):
		n = len(f.unread)
	}
	entries := make([]fs.DirEntry, n)
	for i, name := range f.unread[:n] {
		entries[i] = fs.FileInfoToDirEntry(infoOf(name, f.node.Children[name]))
	}
	f.unread = f.unread[n:]
	return entries, nil
}

func infoOf(name string, n *ext4.Node) fs.FileInfo { return headerOf(path.Base(name), n).FileInfo() }

// modTime is the time that ext4 shows for n.
func modTime(n *ext4.Node) time.Time {
	if n.ModTime.IsZero() {
		return time.Unix(0, 0)
	}
	return n.ModTime
}
