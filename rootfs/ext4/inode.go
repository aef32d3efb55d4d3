package ext4

import (
	"io/fs"
	"math"
	"time"
)

const (
	inodeSize      = 256
	inodeExtraSize = 32
	inodesPerBlock = blockSize / inodeSize

	rootInode    = 2
	journalInode = 8
	firstInode   = 11 // those before it are reserved

	flagIndexed = 0x1000
	flagExtents = 0x80000
)

// fileType is a type's code in an inode and in a directory entry.
type fileType struct {
	mode   uint16
	dirent byte
}

func typeOf(mode fs.FileMode) (fileType, bool) {
	switch mode.Type() {
	case 0:
		return fileType{0x8000, 1}, true
	case fs.ModeDir:
		return fileType{0x4000, 2}, true
	case fs.ModeDevice | fs.ModeCharDevice:
		return fileType{0x2000, 3}, true
	case fs.ModeDevice:
		return fileType{0x6000, 4}, true
	case fs.ModeNamedPipe:
		return fileType{0x1000, 5}, true
	case fs.ModeSocket:
		return fileType{0xc000, 6}, true
	case fs.ModeSymlink:
		return fileType{0xa000, 7}, true
	}
	return fileType{}, false
}

// inode is what the writer works out about a Node.
type inode struct {
	size       int64
	links      uint16
	flags      uint32
	blocks     uint32 // of data, extent nodes and attributes
	xattrBlock uint32
	data       [60]byte // an extent tree's root, a short symlink or a device number
}

// encode fills b, which is zero, but for the attributes that follow the fields.
func (in *inode) encode(b []byte, n *Node) {
	sectors := uint64(in.blocks) * (blockSize / 512)
	le.PutUint16(b[0x00:], unixMode(n.Mode))
	le.PutUint16(b[0x02:], uint16(n.UID))
	le.PutUint32(b[0x04:], uint32(in.size))
	le.PutUint16(b[0x18:], uint16(n.GID))
	le.PutUint16(b[0x1a:], in.links)
	le.PutUint32(b[0x1c:], uint32(sectors))
	le.PutUint32(b[0x20:], in.flags)
	copy(b[0x28:], in.data[:])
	le.PutUint32(b[0x68:], in.xattrBlock)
	le.PutUint32(b[0x6c:], uint32(in.size>>32))
	le.PutUint16(b[0x74:], uint16(sectors>>32))
	le.PutUint16(b[0x78:], uint16(n.UID>>16))
	le.PutUint16(b[0x7a:], uint16(n.GID>>16))
	le.PutUint16(b[0x80:], inodeExtraSize)

	seconds, extra := encodeTime(n.ModTime)
	// Access, change, modification and creation.
	for _, at := range [...][2]int{{0x08, 0x8c}, {0x0c, 0x84}, {0x10, 0x88}, {0x90, 0x94}} {
		le.PutUint32(b[at[0]:], seconds)
		le.PutUint32(b[at[1]:], extra)
	}
}

func unixMode(mode fs.FileMode) uint16 {
	kind, _ := typeOf(mode)
	bits := kind.mode | uint16(mode.Perm())
	for i, flag := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if mode&flag != 0 {
			bits |= 0o1000 << i
		}
	}
	return bits
}

// encodeTime gives signed 32-bit seconds, and a word with the nanoseconds above
// two bits that count how often those seconds have wrapped.
func encodeTime(t time.Time) (seconds, extra uint32) {
	if t.IsZero() {
		return 0, 0
	}
	s := min(max(t.Unix(), math.MinInt32), math.MaxInt32+3<<32)
	return uint32(s), uint32((s-int64(int32(s)))>>32) | uint32(t.Nanosecond())<<2
}

func (in *inode) setDevice(major, minor uint32) {
	if major < 256 && minor < 256 {
		le.PutUint32(in.data[0:], major<<8|minor)
		return
	}
	le.PutUint32(in.data[4:], minor&0xff|major<<8|minor&^0xff<<12)
}

func (w *Writer) setTarget(in *inode, target string) {
	if len(target) < len(in.data) {
		in.size = int64(copy(in.data[:], target))
		return
	}
	block := make([]byte, blockSize)
	c := &Content{size: int64(copy(block, target))}
	w.storeBlocks(c, 0, block)
	w.mapContent(in, c)
}
