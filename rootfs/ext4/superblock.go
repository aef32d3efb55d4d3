package ext4

const (
	compatJournal      = 0x4
	compatXattr        = 0x8
	compatDirIndex     = 0x20
	compatSparseSuper2 = 0x200 // naming no groups: there are no backup superblocks

	incompatFileType = 0x2
	incompatExtents  = 0x40
	incompatFlexBG   = 0x200

	roCompatSparseSuper = 0x1
	roCompatLargeFile   = 0x2
	roCompatHugeFile    = 0x8
	roCompatUninitBG    = 0x10
	roCompatDirNlink    = 0x20
	roCompatExtraIsize  = 0x40
)

// encodeSuperblock leaves every date zero.
func encodeSuperblock(b []byte, l *layout, usedBlocks, usedInodes uint32) {
	compat := uint32(compatXattr | compatDirIndex | compatSparseSuper2)
	if l.journal.links > 0 {
		compat |= compatJournal
		le.PutUint32(b[0xe0:], journalInode)
		b[0xfd] = 1 // a copy of the journal's extents and size follows
		copy(b[0x10c:], l.journal.data[:])
		le.PutUint32(b[0x14c:], uint32(l.journal.size))
	}
	inodes := l.groups * l.inodesPerGroup
	le.PutUint32(b[0x00:], inodes)
	le.PutUint32(b[0x04:], l.blocks)
	le.PutUint32(b[0x0c:], l.blocks-usedBlocks)
	le.PutUint32(b[0x10:], inodes-usedInodes)
	le.PutUint32(b[0x18:], 2) // blocks are 1024 << 2 bytes
	le.PutUint32(b[0x1c:], 2) // and so are clusters
	le.PutUint32(b[0x20:], l.blocksPerGroup)
	le.PutUint32(b[0x24:], l.blocksPerGroup)
	le.PutUint32(b[0x28:], l.inodesPerGroup)
	le.PutUint16(b[0x36:], 0xffff) // no number of mounts forces a check
	le.PutUint16(b[0x38:], 0xef53) // magic
	le.PutUint16(b[0x3a:], 1)      // cleanly unmounted
	le.PutUint16(b[0x3c:], 2)      // on errors, remount read-only
	le.PutUint32(b[0x4c:], 1)      // revision
	le.PutUint32(b[0x54:], firstInode)
	le.PutUint16(b[0x58:], inodeSize)
	le.PutUint32(b[0x5c:], compat)
	le.PutUint32(b[0x60:], incompatFileType|incompatExtents|incompatFlexBG)
	le.PutUint32(b[0x64:], roCompatSparseSuper|roCompatLargeFile|roCompatHugeFile|roCompatUninitBG|roCompatDirNlink|roCompatExtraIsize)
	copy(b[0x68:], l.uuid[:])
	b[0xfc] = hashHalfMD4
	le.PutUint32(b[0x100:], 0xc) // mount with user_xattr and acl
	le.PutUint16(b[0x15c:], inodeExtraSize)
	le.PutUint16(b[0x15e:], inodeExtraSize)
	le.PutUint32(b[0x160:], 2) // names hash as unsigned characters on every CPU
	b[0x174] = 4               // 1 << 4 groups to a flexible group
}
