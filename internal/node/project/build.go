package project

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

var errChanged = errors.New("it keeps changing while it is read: stop what writes it, or list it in " + IgnoreFile)

// builder writes a scanned tree as ext4, and sums all of it but its dates.
type builder struct {
	ctx     context.Context
	store   *ext4.Writer
	opts    Options
	content hash.Hash
}

// build writes the drive into out, and returns the digest of its content.
func build(ctx context.Context, out, root *os.File, tree *entry, opts Options) (string, error) {
	store, err := ext4.NewWriter(out, ext4.Options{})
	if err != nil {
		return "", err
	}
	b := &builder{ctx: ctx, store: store, opts: opts, content: sha256.New()}
	fmt.Fprintln(b.content, opts.UID, opts.GID)
	node, err := b.add(root, tree)
	if err != nil {
		return "", err
	}
	_, err = store.Finish(node)
	return hex.EncodeToString(b.content.Sum(nil)), err
}

func (b *builder) add(dir *os.File, e *entry) (node *ext4.Node, err error) {
	node = &ext4.Node{Mode: guestMode(e), UID: b.opts.UID, GID: b.opts.GID, ModTime: time.Unix(0, e.mtime)}
	fmt.Fprintf(b.content, "%q %o %d\n", e.name, node.Mode, len(e.children))
	switch e.kind() {
	case unix.S_IFDIR:
		return node, b.addChildren(node, dir, e)
	case unix.S_IFLNK:
		node.Target, err = readLink(dir, e.name)
		fmt.Fprintf(b.content, "%q\n", node.Target)
	default:
		node.Content, err = b.readFile(dir, e.name)
	}
	return node, changed(dir, e.name, err)
}

// guestMode lets every user read, and run what the owner may. Setuid is dropped.
func guestMode(e *entry) fs.FileMode {
	mode := fs.FileMode(e.mode)&fs.ModePerm | 0o444
	switch {
	case e.kind() == unix.S_IFLNK:
		return fs.ModeSymlink | fs.ModePerm
	case e.kind() == unix.S_IFDIR:
		return fs.ModeDir | mode | 0o111
	case mode&0o100 != 0:
		return mode | 0o111
	}
	return mode
}

func (b *builder) addChildren(node *ext4.Node, parent *os.File, e *entry) error {
	if len(e.children) == 0 {
		return nil
	}
	dir, err := openAt(parent, e.name, subdirFlags)
	if err != nil {
		return changed(parent, e.name, err)
	}
	defer dir.Close()
	node.Children = make(map[string]*ext4.Node, len(e.children))
	for i := range e.children {
		if node.Children[e.children[i].name], err = b.add(dir, &e.children[i]); err != nil {
			return err
		}
	}
	return nil
}

func (b *builder) readFile(dir *os.File, name string) (*ext4.Content, error) {
	f, err := openAt(dir, name, fileFlags)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, unix.EINVAL
	}
	fmt.Fprintln(b.content, info.Size())
	return b.store.Store(io.TeeReader(f, b), info.Size())
}

// Write sums a file's bytes, and lets the context end a long one.
func (b *builder) Write(p []byte) (int, error) {
	b.content.Write(p)
	return len(p), b.ctx.Err()
}

func readLink(dir *os.File, name string) (string, error) {
	var target [ext4.MaxTarget + 1]byte
	n, err := unix.Readlinkat(int(dir.Fd()), name, target[:])
	if err != nil {
		return "", err
	}
	return string(target[:n]), nil
}

// changed gives errChanged for the errors which mean that a file is no longer
// what the scan saw.
func changed(dir *os.File, name string, err error) error {
	for _, sign := range []error{unix.ENOENT, unix.ELOOP, unix.ENOTDIR, unix.EINVAL, io.ErrUnexpectedEOF} {
		if errors.Is(err, sign) {
			return fmt.Errorf("%q: %w", dir.Name()+"/"+name, errChanged)
		}
	}
	return err
}
