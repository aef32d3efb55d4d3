package ext4

import (
	"bytes"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"
)

// allocator hands out the lowest free blocks, so that what deleted files leave
// is filled before the filesystem grows.
type allocator struct {
	bitmap []uint64
	used   uint32
	end    uint32 // every block from here on is free
	next   uint32 // no block before this one is free
}

// take returns a run of 1 to want blocks.
func (a *allocator) take(want uint32) (start, count uint32) {
	if a.used == a.end {
		return a.extend(want), want
	}
	word := a.next / 64
	for a.bitmap[word] == ^uint64(0) {
		word++
	}
	start = word*64 + uint32(bits.TrailingZeros64(^a.bitmap[word]))
	for count < want && !a.taken(start+count) {
		count++
	}
	a.mark(start, count)
	a.next = start + count
	return start, count
}

// extend returns the start of a run of count blocks past all that are in use.
func (a *allocator) extend(count uint32) uint32 {
	start := a.end
	a.mark(start, count)
	return start
}

func (a *allocator) mark(start, count uint32) {
	a.used += count
	a.end = max(a.end, start+count)
	for len(a.bitmap) <= int(a.end/64) {
		a.bitmap = append(a.bitmap, 0)
	}
	for b := start; b < start+count; b++ {
		a.bitmap[b/64] |= 1 << (b % 64)
	}
}

func (a *allocator) release(start, count uint32) {
	for b := start; b < start+count; b++ {
		a.bitmap[b/64] &^= 1 << (b % 64)
	}
	a.used -= count
	a.next = min(a.next, start)
	for a.end > 0 && !a.taken(a.end-1) {
		a.end--
	}
}

func (a *allocator) taken(block uint32) bool {
	return block < a.end && a.bitmap[block/64]&(1<<(block%64)) != 0
}

// export copies the bits of count blocks from start, both multiples of 64, and
// returns how many are set.
func (a *allocator) export(dst []byte, start, count uint32) (used uint32) {
	first := min(int(start/64), len(a.bitmap))
	for i, word := range a.bitmap[first:min(first+int(count/64), len(a.bitmap))] {
		le.PutUint64(dst[8*i:], word)
		used += uint32(bits.OnesCount64(word))
	}
	return used
}

const (
	writeSize      = 1 << 20
	writebackEvery = 32 << 20
)

var zeros [64 << 10]byte

func isZero(block []byte) bool { return bytes.Equal(block, zeros[:len(block)]) }

// disk joins writes to neighbouring blocks, so that small files do not cost a
// system call each. Its first error sticks, and flush reports it.
type disk struct {
	file    *os.File
	pending []byte
	offset  int64 // of pending
	dirty   int   // bytes written since writeback was last started
	err     error
}

// write stores whole blocks.
func (d *disk) write(block uint32, data []byte) {
	offset := int64(block) * blockSize
	if offset != d.offset+int64(len(d.pending)) || len(d.pending) >= writeSize {
		if d.flush() != nil {
			return
		}
		d.offset = offset
	}
	d.pending = append(d.pending, data...)
}

func (d *disk) flush() error {
	if d.err == nil && len(d.pending) > 0 {
		_, d.err = d.file.WriteAt(d.pending, d.offset)
	}
	if d.dirty += len(d.pending); d.dirty >= writebackEvery {
		// Only a hint. It leaves little for the fsync at the end to wait for.
		_ = unix.SyncFileRange(int(d.file.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
		d.dirty = 0
	}
	d.pending = d.pending[:0]
	return d.err
}

// erase makes blocks read as zeros.
func (d *disk) erase(block, count uint32) {
	offset, length := int64(block)*blockSize, int64(count)*blockSize
	if d.flush() != nil || unix.Fallocate(int(d.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length) == nil {
		return
	}
	for end := offset + length; offset < end && d.err == nil; offset += int64(len(zeros)) {
		_, d.err = d.file.WriteAt(zeros[:min(int64(len(zeros)), end-offset)], offset)
	}
}
