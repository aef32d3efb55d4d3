package snapshotfmt

import (
	"crypto/sha256"
	"iter"
	"sort"
)

// index says where every page of a template is. The pages of all frames of all
// packs, in order, are numbered from 0: those numbers are slots.
type index struct {
	packs  []packEntry
	frames []frame
	files  [fileCount][]extent // ascending by page
	hot    HotSet
	// nearby pages were not recorded, but a cold start reads them too.
	nearby HotSet
}

type packEntry struct {
	inherited  bool
	first, end int // frames
}

// frame is one zstd frame in a pack.
type frame struct {
	sum    [sha256.Size]byte
	offset int64
	size   uint32
	slot   uint32 // of its first page
	pages  uint16
	pack   uint16
}

func (f *frame) end() int64 { return f.offset + int64(f.size) }

// pageCost is the share of the frame's bytes that n of its pages account for.
func (f *frame) pageCost(n int) int64 { return int64(f.size) * int64(n) / int64(f.pages) }

// extent maps consecutive pages of a file to consecutive slots.
type extent struct{ page, count, slot uint32 }

// piece is the part of an extent that lies in one frame.
type piece struct {
	page         uint32
	start, count uint16 // within the frame
	file         uint8
}

func (ix *index) slots() uint32 {
	if len(ix.frames) == 0 {
		return 0
	}
	last := &ix.frames[len(ix.frames)-1]
	return last.slot + uint32(last.pages)
}

// packSlots returns the slots that a pack holds.
func (ix *index) packSlots(pack int) (first, end uint32) {
	p := ix.packs[pack]
	last := &ix.frames[p.end-1]
	return ix.frames[p.first].slot, last.slot + uint32(last.pages)
}

func (ix *index) addPack(inherited bool) {
	ix.packs = append(ix.packs, packEntry{inherited, len(ix.frames), len(ix.frames)})
}

// addFrame appends a frame to the last pack, and returns its first slot.
func (ix *index) addFrame(sum [sha256.Size]byte, size uint32, pages uint16) uint32 {
	pack := &ix.packs[len(ix.packs)-1]
	f := frame{sum: sum, size: size, pages: pages, slot: ix.slots(), pack: uint16(len(ix.packs) - 1)}
	if pack.end > pack.first {
		f.offset = ix.frames[pack.end-1].end()
	}
	ix.frames = append(ix.frames, f)
	pack.end++
	return f.slot
}

func (ix *index) frameOf(slot uint32) int {
	return sort.Search(len(ix.frames), func(i int) bool { return ix.frames[i].slot > slot }) - 1
}

// pieces yields the non-zero pages of a file in [first, end), with their frames.
func (ix *index) pieces(file int, first, end int64) iter.Seq2[int, piece] {
	return func(yield func(int, piece) bool) {
		extents := ix.files[file]
		skip := sort.Search(len(extents), func(i int) bool { return int64(extents[i].page+extents[i].count) > first })
		for _, e := range extents[skip:] {
			if int64(e.page) >= end {
				return
			}
			page, stop := uint32(max(int64(e.page), first)), uint32(min(int64(e.page+e.count), end))
			slot := e.slot + page - e.page
			for i := ix.frameOf(slot); page < stop; i++ {
				start := slot - ix.frames[i].slot
				count := min(stop-page, uint32(ix.frames[i].pages)-start)
				if !yield(i, piece{page, uint16(start), uint16(count), uint8(file)}) {
					return
				}
				page, slot = page+count, slot+count
			}
		}
	}
}

func (ix *index) allPieces(file int) iter.Seq2[int, piece] {
	return ix.pieces(file, 0, maxFileSize/PageSize)
}

// storedPage is a page of a file, and where it is stored.
type storedPage struct {
	page, slot uint32
	frame      int
}

// allPages yields the non-zero pages of a file, in order.
func (ix *index) allPages(file int) iter.Seq[storedPage] {
	return func(yield func(storedPage) bool) {
		for i, pc := range ix.allPieces(file) {
			for n := range uint32(pc.count) {
				if !yield(storedPage{pc.page + n, ix.frames[i].slot + uint32(pc.start) + n, i}) {
					return
				}
			}
		}
	}
}

// withRestoreFiles puts before hot the two files that any restore needs whole.
func withRestoreFiles(hot HotSet) HotSet {
	const whole = maxFileSize / PageSize
	return append(HotSet{{FileVMState, 0, whole}, {FileScratch, 0, whole}}, hot...)
}

// hotFrames marks the frames that a cold start reads.
func (ix *index) hotFrames() []bool { return ix.framesWith(ix.hot) }

// framesWith marks the frames of set, of the nearby pages, and of what a restore needs whole.
func (ix *index) framesWith(set HotSet) []bool {
	hot := make([]bool, len(ix.frames))
	for _, e := range append(withRestoreFiles(set), ix.nearby...) {
		for i := range ix.pieces(fileID(e.File), e.Page, e.Page+e.Count) {
			hot[i] = true
		}
	}
	return hot
}

// run is consecutive frames of one pack: what one request reads.
type run struct{ first, end int }

func (ix *index) runSize(r run) int64 { return ix.frames[r.end-1].end() - ix.frames[r.first].offset }

// runShape says when reading on is better than another request.
type runShape struct {
	gap  int64 // the most unwanted bytes between two wanted frames
	size int64 // the most bytes in all, unless one frame is larger
}

// hotShape is shared by the packer, which bounds the number of hot runs, and
// the reader, which fetches them. Its gap is 4 ms at 1 Gbit/s.
var hotShape = runShape{gap: 512 << 10, size: maxFileSize}

// runs groups the wanted frames into requests.
func (ix *index) runs(shape runShape, wanted func(frame int) bool) []run {
	var runs []run
	for i := range ix.frames {
		if !wanted(i) {
			continue
		}
		if n := len(runs) - 1; n >= 0 {
			f, first, last := &ix.frames[i], &ix.frames[runs[n].first], &ix.frames[runs[n].end-1]
			if f.pack == last.pack && f.offset-last.end() <= shape.gap && f.end()-first.offset <= shape.size {
				runs[n].end = i + 1
				continue
			}
		}
		runs = append(runs, run{i, i + 1})
	}
	return runs
}
