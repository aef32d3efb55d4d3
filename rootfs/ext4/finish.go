package ext4

import (
	"crypto/sha256"
	"fmt"
)

const (
	groupInodesUninit = 1
	groupBlocksUninit = 2
	groupTableZeroed  = 4 // or the guest would write zeros over all of it
)

// layout says where the groups' metadata lies. With flex_bg that can be
// anywhere, so it goes after the files: all block bitmaps, all inode bitmaps,
// all inode tables.
type layout struct {
	geometry
	base    uint32
	uuid    [16]byte
	journal inode // no links if there is none
}

func (l *layout) blockBitmap(group uint32) uint32 { return l.base + group }
func (l *layout) inodeBitmap(group uint32) uint32 { return l.base + l.groups + group }
func (l *layout) inodeTable(group uint32) uint32 {
	return l.base + 2*l.groups + group*l.tableBlocks()
}

// Finish writes the tree under root and returns the filesystem's size. Content
// that the tree does not name must have been discarded. It does not close the file.
func (w *Writer) Finish(root *Node) (int64, error) {
	t, err := number(root)
	if err != nil {
		return 0, err
	}
	if err := w.encodeInodes(t); err != nil {
		return 0, err
	}
	var l layout
	var journalStart uint32
	if w.opts.Journal {
		l.journal, journalStart = w.addJournal(t)
	}
	l.geometry = w.plan(uint32(len(t.files)))
	head := 1 + descriptorBlocks(l.groups)
	if head > w.headBlocks {
		return 0, fmt.Errorf("%d files are too many for one filesystem", len(t.files))
	}
	l.base = w.blocks.extend(l.groupBlocks())
	w.blocks.release(head, w.headBlocks-head)
	l.uuid = deriveUUID(t, l.blocks)

	if w.opts.Journal {
		w.disk.write(journalStart, encodeJournal(l.journal.blocks, l.uuid))
	}
	for i, block := range t.raw {
		w.disk.write(l.inodeTable(0)+uint32(i), block)
	}
	data := make([]byte, head*blockSize)
	for group := range l.groups {
		w.writeGroup(data[blockSize+group*descriptorSize:][:descriptorSize], &l, t, group)
	}
	encodeSuperblock(data[1024:2048], &l, w.blocks.used, uint32(len(t.files)))
	w.disk.write(0, data)
	if err := w.disk.flush(); err != nil {
		return 0, err
	}
	size := int64(l.blocks) * blockSize
	return size, w.disk.file.Truncate(size)
}

// deriveUUID tells different filesystems apart without being random.
func deriveUUID(t *table, blocks uint32) [16]byte {
	h := sha256.New()
	h.Write(le.AppendUint32(nil, blocks))
	for _, block := range t.raw {
		h.Write(block)
	}
	uuid := [16]byte(h.Sum(nil))
	uuid[6], uuid[8] = uuid[6]&0x0f|0x80, uuid[8]&0x3f|0x80 // version 8
	return uuid
}

// writeGroup fills a group's descriptor, and writes those of its bitmaps that
// the kernel cannot work out for itself.
func (w *Writer) writeGroup(desc []byte, l *layout, t *table, group uint32) {
	flags := uint16(groupTableZeroed)
	bitmap := w.chunk[:blockSize]

	clear(bitmap)
	first := group * l.blocksPerGroup
	blocks := min(l.blocksPerGroup, l.blocks-first)
	usedBlocks := w.blocks.export(bitmap, first, l.blocksPerGroup)
	if usedBlocks == 0 && group < l.groups-1 {
		flags |= groupBlocksUninit
	} else {
		setBits(bitmap, blocks, bitsPerBlock)
		w.disk.write(l.blockBitmap(group), bitmap)
	}

	files := t.files[min(int(group*l.inodesPerGroup), len(t.files)):]
	files = files[:min(int(l.inodesPerGroup), len(files))]
	if len(files) == 0 {
		flags |= groupInodesUninit
	} else {
		clear(bitmap)
		setBits(bitmap, 0, uint32(len(files)))
		setBits(bitmap, l.inodesPerGroup, bitsPerBlock)
		w.disk.write(l.inodeBitmap(group), bitmap)
	}
	var dirs uint16
	for _, f := range files {
		if f.node != nil && f.node.Mode.IsDir() {
			dirs++
		}
	}

	freeInodes := uint16(l.inodesPerGroup - uint32(len(files)))
	le.PutUint32(desc[0x00:], l.blockBitmap(group))
	le.PutUint32(desc[0x04:], l.inodeBitmap(group))
	le.PutUint32(desc[0x08:], l.inodeTable(group))
	le.PutUint16(desc[0x0c:], uint16(blocks-usedBlocks))
	le.PutUint16(desc[0x0e:], freeInodes)
	le.PutUint16(desc[0x10:], dirs)
	le.PutUint16(desc[0x12:], flags)
	le.PutUint16(desc[0x1c:], freeInodes) // never used, so never read
	le.PutUint16(desc[0x1e:], crc16(l.uuid[:], le.AppendUint32(nil, group), desc[:0x1e]))
}

func setBits(bitmap []byte, from, to uint32) {
	for i := from; i < to; i++ {
		bitmap[i/8] |= 1 << (i % 8)
	}
}

func crc16(parts ...[]byte) uint16 {
	crc := uint16(0xffff)
	for _, part := range parts {
		for _, b := range part {
			crc ^= uint16(b)
			for range 8 {
				crc = crc>>1 ^ 0xa001*(crc&1)
			}
		}
	}
	return crc
}
