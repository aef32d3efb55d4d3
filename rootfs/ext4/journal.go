package ext4

import "encoding/binary"

const (
	journalMagic      = 0xc03b3998
	journalSuperblock = 4
	minJournalBlocks  = 1024
)

// journalBlocks gives a filesystem a journal of 4 to 128 MiB.
func journalBlocks(filesystemBlocks uint32) uint32 {
	return min(max(filesystemBlocks/64, minJournalBlocks), maxExtentBlocks)
}

// addJournal makes the journal's inode. Its blocks are free ones, hence zero,
// which is an empty log.
func (w *Writer) addJournal(t *table) (in inode, start uint32) {
	count := journalBlocks(max(w.fixedBlocks, w.blocks.used+blocksFor(w.opts.Free)))
	start = w.blocks.extend(count)
	in.links = 1
	w.mapContent(&in, &Content{size: int64(count) * blockSize, extents: []extent{{0, start, count}}})
	in.encode(t.slot(journalInode), &Node{Mode: 0o600})
	return in, start
}

func encodeJournal(blocks uint32, uuid [16]byte) []byte {
	b, be := make([]byte, blockSize), binary.BigEndian
	be.PutUint32(b[0x00:], journalMagic)
	be.PutUint32(b[0x04:], journalSuperblock)
	be.PutUint32(b[0x0c:], blockSize)
	be.PutUint32(b[0x10:], blocks)
	be.PutUint32(b[0x14:], 1) // the log's first block
	be.PutUint32(b[0x18:], 1) // the next transaction
	copy(b[0x30:], uuid[:])
	be.PutUint32(b[0x40:], 1) // filesystems that share it
	return b
}
