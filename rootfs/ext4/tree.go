package ext4

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
)

// table is a tree on its way to being inodes. Inode n is files[n-1].
type table struct {
	files   []file
	numbers map[*Node]uint32
	raw     [][]byte // the encoded inodes, a block at a time
}

type file struct {
	node   *Node // nil for a reserved inode
	parent uint32
	links  uint32 // its names; for a directory, its subdirectories
}

// number gives every file under root an inode, and a directory's entries
// neighbouring ones, so that listing it reads few blocks.
func number(root *Node) (*table, error) {
	if root == nil || !root.Mode.IsDir() {
		return nil, errors.New("the root is not a directory")
	}
	t := &table{files: make([]file, firstInode-1), numbers: map[*Node]uint32{root: rootInode}}
	t.files[rootInode-1] = file{node: root, parent: rootInode}
	if err := root.Validate(); err != nil {
		return nil, fmt.Errorf("/: %w", err)
	}
	return t, t.numberDir(root, "/")
}

func (t *table) numberDir(dir *Node, path string) error {
	names := slices.Sorted(maps.Keys(dir.Children))
	for _, name := range names {
		if err := t.link(t.numbers[dir], name, dir.Children[name]); err != nil {
			return fmt.Errorf("%q: %w", path+name, err)
		}
	}
	for _, name := range names {
		if child := dir.Children[name]; child.Mode.IsDir() {
			if err := t.numberDir(child, path+name+"/"); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *table) link(parent uint32, name string, n *Node) error {
	if name == "" || name == "." || name == ".." || len(name) > MaxName || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("not a file name of 1 to %d bytes", MaxName)
	}
	ino, seen := t.numbers[n]
	switch {
	case n == nil:
		return errors.New("no node")
	case seen && n.Mode.IsDir():
		return errors.New("a directory cannot have two names")
	case !seen:
		if err := n.Validate(); err != nil {
			return err
		}
		t.files = append(t.files, file{node: n, parent: parent})
		ino = uint32(len(t.files))
		t.numbers[n] = ino
	}
	if n.Mode.IsDir() {
		t.files[parent-1].links++
	} else if t.files[ino-1].links++; t.files[ino-1].links > MaxLinks {
		return fmt.Errorf("a file can have at most %d hard links", MaxLinks)
	}
	return nil
}

// slot returns the bytes of an inode.
func (t *table) slot(ino uint32) []byte {
	for len(t.raw)*inodesPerBlock < int(ino) {
		t.raw = append(t.raw, make([]byte, blockSize))
	}
	return t.raw[(ino-1)/inodesPerBlock][(ino-1)%inodesPerBlock*inodeSize:][:inodeSize]
}

// encodeInodes fills t.raw, and stores the blocks that inodes need beyond
// their contents: directories, long symlinks, attributes and extent nodes.
func (w *Writer) encodeInodes(t *table) error {
	for i, f := range t.files {
		if f.node == nil {
			continue
		}
		ino, n := uint32(i+1), f.node
		in := inode{links: uint16(f.links)}
		switch n.Mode.Type() {
		case 0:
			w.mapContent(&in, n.Content)
		case fs.ModeDir:
			if err := w.setDir(&in, t, ino); err != nil {
				return err
			}
		case fs.ModeSymlink:
			w.setTarget(&in, n.Target)
		case fs.ModeDevice, fs.ModeDevice | fs.ModeCharDevice:
			in.setDevice(n.Major, n.Minor)
		}
		if err := w.setXattrs(&in, t.slot(ino), n.Xattrs); err != nil {
			return err
		}
		in.encode(t.slot(ino), n)
	}
	return w.check()
}

func (w *Writer) setDir(in *inode, t *table, ino uint32) error {
	f := t.files[ino-1]
	dir, _ := typeOf(fs.ModeDir)
	entries := make([]dirent, 0, 2+len(f.node.Children))
	entries = append(entries, dirent{name: ".", inode: ino, kind: dir.dirent}, dirent{name: "..", inode: f.parent, kind: dir.dirent})
	for name, child := range f.node.Children {
		kind, _ := typeOf(child.Mode)
		entries = append(entries, dirent{name: name, inode: t.numbers[child], kind: kind.dirent})
	}
	slices.SortFunc(entries[2:], func(a, b dirent) int { return strings.Compare(a.name, b.name) })
	data, indexed, err := encodeDir(entries)
	if err != nil {
		return err
	}
	c := &Content{size: int64(len(data))}
	w.storeBlocks(c, 0, data)
	w.mapContent(in, c)
	if indexed {
		in.flags |= flagIndexed
	}
	in.links = 1 // "too many to count"
	if f.links+2 <= MaxLinks {
		in.links = uint16(f.links + 2)
	}
	return nil
}
