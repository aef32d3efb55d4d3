package ext4

const (
	bitsPerBlock   = 8 * blockSize // the most blocks or inodes in a group
	descriptorSize = 32
	minBlocks      = 64
)

// geometry is how a filesystem divides into block groups.
type geometry struct {
	blocks         uint32
	groups         uint32
	blocksPerGroup uint32
	inodesPerGroup uint32
}

func descriptorBlocks(groups uint32) uint32 { return ceilDiv(groups*descriptorSize, blockSize) }

func (g geometry) tableBlocks() uint32 { return g.inodesPerGroup / inodesPerBlock }

// groupBlocks counts every group's two bitmaps and inode table.
func (g geometry) groupBlocks() uint32 { return g.groups * (2 + g.tableBlocks()) }

// divide makes groups of blocks, smaller ones if there are more inodes than
// groups of the usual size can number.
func divide(blocks, inodes uint32) geometry {
	g := geometry{blocks: blocks, blocksPerGroup: bitsPerBlock}
	for {
		g.groups = ceilDiv(blocks, g.blocksPerGroup)
		g.inodesPerGroup = ceilDiv(ceilDiv(inodes, g.groups), inodesPerBlock) * inodesPerBlock
		if g.inodesPerGroup <= bitsPerBlock {
			return g
		}
		g.blocksPerGroup /= 2
	}
}

// spareInodes is mke2fs's one per 16 KiB, and up to one per block on a small
// disk, where a single node_modules would use them up.
func spareInodes(blocks uint32) uint32 { return max(blocks/4, min(blocks, 1<<16)) }

// plan finds the smallest filesystem for what is stored, the inodes in use and
// the free space asked for.
func (w *Writer) plan(inodes uint32) geometry {
	if w.fixedBlocks != 0 {
		return divide(w.fixedBlocks, spareInodes(w.fixedBlocks))
	}
	free := blocksFor(w.opts.Free)
	inodes += spareInodes(free)
	for blocks := max(w.blocks.end+inodes/inodesPerBlock, minBlocks); ; {
		g := divide(blocks, inodes)
		needed := w.blocks.end
		if free > 0 {
			// The kernel keeps 2%, up to 16 MiB, for itself, and files need
			// a few blocks for their directories and extent trees.
			needed = max(needed, w.blocks.used+free+min(blocks/50, 4096)+16+free/4096)
		}
		if needed += g.groupBlocks(); needed <= blocks {
			return g
		}
		blocks = needed
	}
}
