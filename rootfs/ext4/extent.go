package ext4

import "slices"

const (
	extentMagic     = 0xf30a
	extentSize      = 12 // of a header, an index entry and an extent alike
	maxExtentBlocks = 32768
	extentsInInode  = 4
	extentsInBlock  = blockSize/extentSize - 1
)

// extent maps count blocks of a file, from logical on, to the disk. In an index
// node it points at the block of the node below.
type extent struct {
	logical, start, count uint32
}

func (c *Content) add(e extent) {
	if n := len(c.extents); n > 0 {
		last := &c.extents[n-1]
		if last.logical+last.count == e.logical && last.start+last.count == e.start && last.count+e.count <= maxExtentBlocks {
			last.count += e.count
			return
		}
	}
	c.extents = append(c.extents, e)
}

// mapContent gives the inode c's size and extent tree.
func (w *Writer) mapContent(in *inode, c *Content) {
	var level []extent
	if c != nil {
		level = c.extents
	}
	in.size = c.Size()
	in.flags |= flagExtents
	for _, e := range level {
		in.blocks += e.count
	}
	depth := 0
	for ; len(level) > extentsInInode; depth++ {
		var parents []extent
		for part := range slices.Chunk(level, extentsInBlock) {
			block := make([]byte, blockSize)
			putExtentNode(block, part, depth)
			parents = append(parents, extent{logical: part[0].logical, start: w.storeBlock(block)})
		}
		in.blocks += uint32(len(parents))
		level = parents
	}
	putExtentNode(in.data[:], level, depth)
}

func putExtentNode(b []byte, entries []extent, depth int) {
	le.PutUint16(b[0:], extentMagic)
	le.PutUint16(b[2:], uint16(len(entries)))
	le.PutUint16(b[4:], uint16(len(b)/extentSize-1))
	le.PutUint16(b[6:], uint16(depth))
	for _, e := range entries {
		b = b[extentSize:]
		le.PutUint32(b, e.logical)
		if depth > 0 {
			le.PutUint32(b[4:], e.start)
			continue
		}
		le.PutUint16(b[4:], uint16(e.count))
		le.PutUint32(b[8:], e.start)
	}
}
