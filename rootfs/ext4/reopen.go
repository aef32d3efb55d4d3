package ext4

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"time"
)

var errForeign = errors.New("it is not as this package left it, or has a journal")

// Reopen undoes Finish, for a filesystem with no journal that nothing has written
// to since. It returns the tree, and a Writer with no Options that has the tree's
// contents. Until the next Finish, f holds no filesystem.
//
// It checks for accidents, not for attacks: never give it a disk that a guest could write to.
func Reopen(f *os.File) (*Writer, *Node, error) {
	w, err := NewWriter(f, Options{})
	if err != nil {
		return nil, nil, err
	}
	r := reader{w: w, nodes: map[uint32]*Node{}}
	r.readTable()
	root := r.node(rootInode)
	if r.require(root.Mode.IsDir()) {
		r.err = w.eraseMetadata()
	}
	if r.err != nil {
		return nil, nil, fmt.Errorf("reopening %s: %w", f.Name(), r.err)
	}
	return w, root, nil
}

// eraseMetadata leaves nothing in the file but the contents, which alone are marked as taken.
func (w *Writer) eraseMetadata() error {
	if err := w.disk.file.Truncate(int64(w.blocks.end) * blockSize); err != nil {
		return err
	}
	w.disk.erase(0, w.headBlocks)
	for block := w.headBlocks; block < w.blocks.end; block++ {
		start := block
		for !w.blocks.taken(block) {
			block++
		}
		if block > start {
			w.disk.erase(start, block-start)
		}
	}
	return w.disk.err
}

// reader decodes what Finish encodes, and no other ext4. Its first error sticks.
type reader struct {
	w      *Writer
	blocks uint32 // the filesystem's size
	inodes []byte
	nodes  map[uint32]*Node
	err    error
}

// require reports whether all is well so far.
func (r *reader) require(ok bool) bool {
	if !ok && r.err == nil {
		r.err = errForeign
	}
	return r.err == nil
}

// read returns nil on failure.
func (r *reader) read(start, count uint32) []byte {
	if !r.require(start < r.blocks && count <= r.blocks-start) {
		return nil
	}
	data := make([]byte, int(count)*blockSize)
	if _, r.err = r.w.disk.file.ReadAt(data, int64(start)*blockSize); r.err != nil {
		return nil
	}
	return data
}

// readTable reads the inodes. The UUID is their digest, so it shows that they are ours.
func (r *reader) readTable() {
	var info fs.FileInfo
	if info, r.err = r.w.disk.file.Stat(); r.err != nil {
		return
	}
	r.blocks = blocksFor(info.Size())
	head := r.read(0, 2)
	if head == nil {
		return
	}
	super, used := head[1024:], le.Uint32(head[1024:])-le.Uint32(head[1024+0x10:])
	r.inodes = r.read(le.Uint32(head[blockSize+0x08:]), ceilDiv(used, inodesPerBlock))
	r.require(le.Uint32(super[0x5c:])&compatJournal == 0 && [16]byte(super[0x68:]) == deriveUUID(&table{raw: [][]byte{r.inodes}}, r.blocks))
}

// node returns an inode's file with all that is under it, and marks their contents as taken.
func (r *reader) node(ino uint32) *Node {
	if n := r.nodes[ino]; n != nil {
		r.require(!n.Mode.IsDir())
		return n
	}
	if !r.require(ino > 0 && int(ino) <= len(r.inodes)/inodeSize) {
		return &Node{}
	}
	b := r.inodes[int(ino-1)*inodeSize:][:inodeSize]
	n := &Node{
		Mode:    r.mode(le.Uint16(b)),
		UID:     uint32(le.Uint16(b[0x02:])) | uint32(le.Uint16(b[0x78:]))<<16,
		GID:     uint32(le.Uint16(b[0x18:])) | uint32(le.Uint16(b[0x7a:]))<<16,
		ModTime: decodeTime(le.Uint32(b[0x10:]), le.Uint32(b[0x88:])),
	}
	r.nodes[ino] = n
	if le.Uint32(b[xattrInodeOffset:]) == xattrMagic {
		r.addXattrs(n, b[xattrInodeOffset+4:], 0)
	}
	if block := le.Uint32(b[0x68:]); block != 0 {
		r.addXattrs(n, r.read(block, 1), xattrBlockHeader)
	}
	data, c := b[0x28:][:60], &Content{size: int64(le.Uint32(b[0x04:])) | int64(le.Uint32(b[0x6c:]))<<32}
	if le.Uint32(b[0x20:])&flagExtents != 0 {
		r.addExtents(c, data, le.Uint16(data[6:]))
	}
	switch n.Mode.Type() {
	case 0:
		n.Content = r.take(c)
	case fs.ModeDir:
		n.Children = r.children(r.bytes(c))
	case fs.ModeSymlink:
		if len(c.extents) > 0 {
			data = r.bytes(c)
		}
		if r.require(uint64(c.size) <= uint64(len(data))) {
			n.Target = string(data[:c.size])
		}
	case fs.ModeDevice, fs.ModeDevice | fs.ModeCharDevice:
		// The short form is the long one, for small numbers and in another place.
		device := le.Uint32(data) | le.Uint32(data[4:])
		n.Major, n.Minor = device>>8&0xfff, device&0xff|device>>12&^0xff
	}
	return n
}

func (r *reader) mode(bits uint16) fs.FileMode {
	mode := fs.FileMode(bits).Perm()
	for i, flag := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if bits&(0o1000<<i) != 0 {
			mode |= flag
		}
	}
	for _, kind := range [...]fs.FileMode{0, fs.ModeDir, fs.ModeSymlink, fs.ModeDevice, fs.ModeDevice | fs.ModeCharDevice, fs.ModeNamedPipe, fs.ModeSocket} {
		if unixMode(mode|kind) == bits {
			return mode | kind
		}
	}
	r.require(false)
	return mode
}

func decodeTime(seconds, extra uint32) time.Time {
	return time.Unix(int64(int32(seconds))+int64(extra&3)<<32, int64(extra>>2))
}

func (r *reader) addExtents(c *Content, node []byte, depth uint16) {
	if !r.require(node != nil && le.Uint16(node) == extentMagic && int(le.Uint16(node[2:])) < len(node)/extentSize && le.Uint16(node[6:]) == depth) {
		return
	}
	for e := range slices.Chunk(node[extentSize:][:int(le.Uint16(node[2:]))*extentSize], extentSize) {
		if depth > 0 {
			r.addExtents(c, r.read(le.Uint32(e[4:]), 1), depth-1)
		} else {
			c.extents = append(c.extents, extent{le.Uint32(e), le.Uint32(e[8:]), uint32(le.Uint16(e[4:]))})
		}
	}
}

func (r *reader) take(c *Content) *Content {
	for _, e := range c.extents {
		free := e.count > 0 && e.start < r.blocks && e.count <= r.blocks-e.start
		for i := uint32(0); free && i < e.count; i++ {
			free = !r.w.blocks.taken(e.start + i)
		}
		if r.require(free) {
			r.w.blocks.mark(e.start, e.count)
		}
	}
	return c
}

// bytes returns the blocks of a directory or a symlink, which have no holes.
func (r *reader) bytes(c *Content) (data []byte) {
	for _, e := range c.extents {
		data = append(data, r.read(e.start, e.count)...)
	}
	return data
}

// children reads a directory from end to end, which skips its index.
func (r *reader) children(data []byte) map[string]*Node {
	children := map[string]*Node{}
	for len(data) > 0 && r.require(len(data) >= direntHeader) {
		ino, size, end := le.Uint32(data), int(le.Uint16(data[4:])), direntHeader+int(data[6])
		if !r.require(end <= size && size <= len(data)) {
			break
		}
		if name := string(data[direntHeader:end]); ino != 0 && name != "." && name != ".." {
			children[name] = r.node(ino)
		}
		data = data[size:]
	}
	return children
}

var xattrPrefixes = map[byte]string{
	namespaceUser: "user.", namespaceTrusted: "trusted.", namespaceSecurity: "security.",
	namespaceACL: "system.posix_acl_access", namespaceDefaultACL: "system.posix_acl_default",
}

// addXattrs undoes putXattrs.
func (r *reader) addXattrs(n *Node, b []byte, offset int) {
	if n.Xattrs == nil {
		n.Xattrs = map[string]string{}
	}
	for r.require(offset+4 <= len(b)) && le.Uint32(b[offset:]) != 0 {
		entry, end := b[offset:], xattrEntrySize+int(b[offset])
		if !r.require(end <= len(entry)) {
			return
		}
		namespace, at, size := entry[1], int(le.Uint16(entry[2:])), int(le.Uint32(entry[8:]))
		if !r.require(xattrPrefixes[namespace] != "" && at+size <= len(b)) {
			return
		}
		value := b[at : at+size]
		if namespace == namespaceACL || namespace == namespaceDefaultACL {
			value = r.acl(value)
		}
		n.Xattrs[xattrPrefixes[namespace]+string(entry[xattrEntrySize:end])] = string(value)
		offset += align4(end)
	}
}

// acl undoes diskACL.
func (r *reader) acl(disk []byte) []byte {
	acl := le.AppendUint32(nil, 2)
	for at := 4; at < len(disk) && r.require(at+4 <= len(disk)); at += 4 {
		acl = append(acl, disk[at:at+4]...)
		id := uint32(math.MaxUint32)
		if tag := le.Uint16(disk[at:]); (tag == aclNamedUser || tag == aclNamedGroup) && r.require(at+8 <= len(disk)) {
			at += 4
			id = le.Uint32(disk[at:])
		}
		acl = le.AppendUint32(acl, id)
	}
	return acl
}
