package files

import (
	"archive/tar"
	"io"

	"github.com/sbxkit/sbxkit/rootfs"
)

// Image is a flattened image as a Tree.
type Image struct{ *rootfs.Tree }

// Lstat implements Tree.
func (t Image) Lstat(name string) (Info, error) {
	stat, err := t.Tree.Lstat(name)
	if err != nil {
		return Info{}, err
	}
	return Info{Header: portable(stat.Sys().(*tar.Header)), Inode: t.Identity(name)}, nil
}

// ReadDir implements Tree.
func (t Image) ReadDir(name string) ([]string, error) {
	entries, err := t.Tree.ReadDir(name)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

// Open implements Tree.
func (t Image) Open(name string) (io.ReadCloser, error) { return t.Tree.Open(name) }
