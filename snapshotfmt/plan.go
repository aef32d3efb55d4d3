package snapshotfmt

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
)

// plan decides where each distinct page of a bundle is stored.
type plan struct {
	files    [fileCount]*scannedFile
	contents []content
	ids      map[pageHash]uint32 // into contents
	// pageIDs gives the content of each non-zero page of each file.
	pageIDs [fileCount][]uint32
	// hot lists the hot contents in order of first use.
	hot    []uint32
	nearby HotSet
	// dormant pages do not count towards nearbyShare.
	dormant int
}

// content is one distinct page.
type content struct {
	position  uint32 // among the non-zero pages of the first file that holds it
	slot      uint32 // in the base while planning, then in the new index
	baseFrame uint32
	file      uint8
	hot       bool
	inherited bool
	// stable pages are likely to be in the next build too: they are on the
	// rootfs, or were in the last build.
	stable bool
	// resident pages are in the guest's memory, whichever file holds them first.
	resident bool
}

func newPlan(files [fileCount]*scannedFile) *plan {
	pages := 0
	for _, f := range files {
		pages += len(f.pages)
	}
	p := &plan{files: files, contents: make([]content, 0, pages), ids: make(map[pageHash]uint32, pages)}
	for file, f := range files {
		p.pageIDs[file] = make([]uint32, len(f.hashes))
		for position, hash := range f.hashes {
			id, seen := p.ids[hash]
			if !seen {
				id = uint32(len(p.contents))
				p.ids[hash] = id
				p.contents = append(p.contents, content{position: uint32(position), file: uint8(file), stable: file == rootfsID})
			}
			p.pageIDs[file][position] = id
			if file == memoryID {
				p.contents[id].resident = true
			}
		}
	}
	return p
}

// contentsOf yields the non-zero pages of an extent, and their contents.
func (p *plan) contentsOf(e Extent) iter.Seq2[int64, uint32] {
	return func(yield func(int64, uint32) bool) {
		file := fileID(e.File)
		pages := p.files[file].pages
		position, _ := slices.BinarySearch(pages, uint32(e.Page))
		for ; position < len(pages) && int64(pages[position]) < e.Page+e.Count; position++ {
			if !yield(int64(pages[position]), p.pageIDs[file][position]) {
				return
			}
		}
	}
}

func (p *plan) markHot(set HotSet) {
	for _, e := range set {
		for _, id := range p.contentsOf(e) {
			if !p.contents[id].hot {
				p.contents[id].hot = true
				p.hot = append(p.hot, id)
			}
		}
	}
}

const (
	// Nearby pages are a guess, so they are held to a share of all distinct pages,
	// and to a share of the hot ones. They compress twice as well as most.
	nearbyShare = 0.04
	nearbyToHot = 1.0 / 3
	// nearbyBlock is the aligned pages of memory that count as next to each other.
	nearbyBlock = 32
)

// chooseNearby guesses what a clone will touch that the recorded ones did not.
// That is nearly all heap and kernel memory next to what they did touch, and each
// such page would cost a cold start a round trip. Copies of the disk are left out.
func (p *plan) chooseNearby(hot HotSet) (nearby HotSet) {
	room := int(min(nearbyShare*float64(len(p.contents)-p.dormant), nearbyToHot*float64(len(p.hot))))
	for _, block := range p.hotBlocks(hot) {
		for page, id := range p.contentsOf(Extent{FileMemory, block * nearbyBlock, nearbyBlock}) {
			if c := &p.contents[id]; room > 0 && c.file == memoryID && !c.hot {
				nearby, room = nearby.With(FileMemory, page), room-1
			}
		}
	}
	return nearby
}

// hotBlocks lists the blocks of memory that have hot pages which are on no disk,
// those with the most first.
func (p *plan) hotBlocks(hot HotSet) []int64 {
	pages := make(map[int64]int)
	for _, e := range hot {
		for page, id := range p.contentsOf(e) {
			if p.contents[id].file == memoryID {
				pages[page/nearbyBlock]++
			}
		}
	}
	return slices.SortedFunc(maps.Keys(pages), func(a, b int64) int { return cmp.Or(pages[b]-pages[a], cmp.Compare(a, b)) })
}

// streams lists the pages to store, in groups that share no pack. Hot pages are
// apart so that a cold start reads only them. Stable pages are apart so that a
// rebuild finds a pack either nearly all useful or nearly all useless. Of those,
// the resident ones are apart because most misses are among them.
func (p *plan) streams() [][]uint32 {
	var hotFleeting, hotStable, coldResident, coldStable, coldFleeting []uint32
	for _, id := range p.hot {
		switch c := &p.contents[id]; {
		case c.inherited:
		case c.stable:
			hotStable = append(hotStable, id)
		default:
			hotFleeting = append(hotFleeting, id)
		}
	}
	for id := range p.contents {
		switch c := &p.contents[id]; {
		case c.inherited || c.hot:
		case c.stable && c.resident:
			coldResident = append(coldResident, uint32(id))
		case c.stable:
			coldStable = append(coldStable, uint32(id))
		default:
			coldFleeting = append(coldFleeting, uint32(id))
		}
	}
	return [][]uint32{hotFleeting, hotStable, coldResident, coldStable, coldFleeting}
}

// read fills buf with the given contents, reading neighbours together.
func (p *plan) read(ids []uint32, buf []byte) error {
	for len(ids) > 0 {
		file, page := p.locate(ids[0])
		n := 1
		for ; n < len(ids); n++ {
			if nextFile, nextPage := p.locate(ids[n]); nextFile != file || nextPage != page+int64(n) {
				break
			}
		}
		if err := readPages(file, file.size, page, buf[:n*PageSize]); err != nil {
			return err
		}
		for i := 0; i < n && file.data != nil; i++ {
			if hashPage(buf[i*PageSize:][:PageSize]) != p.hash(ids[i]) {
				return corruptf("page %d of %s does not match its hash", page+int64(i), file.Name())
			}
		}
		ids, buf = ids[n:], buf[n*PageSize:]
	}
	return nil
}

func (p *plan) locate(id uint32) (*scannedFile, int64) {
	c := &p.contents[id]
	return p.files[c.file], int64(p.files[c.file].pages[c.position])
}

func (p *plan) hash(id uint32) pageHash {
	c := &p.contents[id]
	return p.files[c.file].hashes[c.position]
}

// extents maps a file to the slots that its pages were given.
func (p *plan) extents(file int) []extent {
	var extents []extent
	for position, page := range p.files[file].pages {
		slot := p.contents[p.pageIDs[file][position]].slot
		if n := len(extents) - 1; n >= 0 && extents[n].page+extents[n].count == page && extents[n].slot+extents[n].count == slot {
			extents[n].count++
		} else {
			extents = append(extents, extent{page, 1, slot})
		}
	}
	return extents
}

func checkHotSet(hot HotSet, config *Config) error {
	var total int64
	for _, e := range hot {
		file, known := config.Files[e.File]
		if !known || e.Page < 0 || e.Count < 1 || e.Count > pagesIn(file.Size)-e.Page {
			return fmt.Errorf("the hot set names %d pages from page %d of %q, which the bundle does not have", e.Count, e.Page, e.File)
		}
		total += e.Count
	}
	if err := checkLimit("the number of hot pages", total, maxDataPages); err != nil {
		return err
	}
	return checkLimit("the number of hot extents", len(hot), maxHotExtents)
}
