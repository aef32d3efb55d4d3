package snapshotfmt

import "context"

// Stats says where a template's stored bytes go.
type Stats struct {
	// Total is New plus Inherited, which is in blobs that the base had.
	Total     int64 `json:"total"`
	New       int64 `json:"new"`
	Inherited int64 `json:"inherited"`

	// These add up to Total too. A page that several files hold counts for the
	// first of them here, and a frame's bytes are shared evenly among its pages.
	Rootfs    int64 `json:"rootfs"`
	Scratch   int64 `json:"scratch"`
	VMState   int64 `json:"vmstate"`
	Memory    int64 `json:"memory"`
	Project   int64 `json:"project,omitempty"`
	Unused    int64 `json:"unused"` // in inherited packs
	Index     int64 `json:"index"`  // with the config
	Hashes    int64 `json:"hashes"`
	Inventory int64 `json:"inventory"`

	Packs int `json:"packs"`
	// HotPages is the size of the recorded hot set. A cold start reads it, pages
	// near it, the vmstate and the scratch disk as HotBytes, in HotRequests requests.
	HotPages    int64 `json:"hotPages"`
	HotBytes    int64 `json:"hotBytes"`
	HotRequests int   `json:"hotRequests"`
}

// Stats reads the index.
func (t *Template) Stats(ctx context.Context) (Stats, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return Stats{}, err
	}
	return ix.stats(t.Manifest), nil
}

func (ix *index) stats(m *Manifest) Stats {
	s := Stats{Total: m.Size(), Index: m.index.Size + m.Config.Size, Inventory: m.inventory.Size, Packs: len(ix.packs)}
	for i, p := range ix.packs {
		s.Hashes += m.hashes[i].Size
		if p.inherited {
			s.Inherited += m.packs[i].Size + m.hashes[i].Size
		}
	}
	s.New = s.Total - s.Inherited

	owners := ix.owners()
	shares := [fileCount + 1]*int64{&s.Rootfs, &s.Scratch, &s.VMState, &s.Memory, &s.Project, &s.Unused}
	for i := range ix.frames {
		f := &ix.frames[i]
		for n := range int(f.pages) {
			*shares[owners[f.slot+uint32(n)]] += f.pageCost(n+1) - f.pageCost(n)
		}
	}

	for _, e := range ix.hot {
		s.HotPages += e.Count
	}
	hot := ix.hotFrames()
	for _, r := range ix.runs(hotShape, func(i int) bool { return hot[i] }) {
		s.HotBytes += ix.runSize(r)
		s.HotRequests++
	}
	return s
}

// owners gives the first file that holds each slot's page, or fileCount.
func (ix *index) owners() []uint8 {
	owners := make([]uint8, ix.slots())
	for slot := range owners {
		owners[slot] = fileCount
	}
	for file, extents := range ix.files {
		for _, e := range extents {
			for slot := e.slot; slot < e.slot+e.count; slot++ {
				owners[slot] = min(owners[slot], uint8(file))
			}
		}
	}
	return owners
}

// PageKind says what a page of guest memory costs.
type PageKind string

// The kinds of page. A page is of the first kind that fits it.
const (
	PageZero      PageKind = "zero"      // not stored
	PageHot       PageKind = "hot"       // in the hot set
	PageDisk      PageKind = "disk"      // the same as a disk block
	PageInherited PageKind = "inherited" // in one of the base's packs
	PageNew       PageKind = "new"
)

// PageRun is consecutive pages of one kind.
type PageRun struct {
	Kind  PageKind `json:"kind"`
	Count int64    `json:"count"`
}

// MemoryMap describes all of guest memory, in order. It reads the index.
func (t *Template) MemoryMap(ctx context.Context) ([]PageRun, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	var runs []PageRun
	var next int64
	extend := func(kind PageKind, end int64) {
		if n := len(runs) - 1; n >= 0 && runs[n].Kind == kind {
			runs[n].Count += end - next
		} else if end > next {
			runs = append(runs, PageRun{kind, end - next})
		}
		next = end
	}
	pages := pagesIn(t.Config.Files[FileMemory].Size)
	owners, hot := ix.owners(), ix.hotMemory(pages)
	for at := range ix.allPages(memoryID) {
		extend(PageZero, int64(at.page))
		kind := PageNew
		switch {
		case hot[at.page]:
			kind = PageHot
		case owners[at.slot] <= scratchID:
			kind = PageDisk
		case ix.packs[ix.frames[at.frame].pack].inherited:
			kind = PageInherited
		}
		extend(kind, next+1)
	}
	extend(PageZero, pages)
	return runs, nil
}

func (ix *index) hotMemory(pages int64) []bool {
	hot := make([]bool, pages)
	for _, e := range ix.hot {
		for page := e.Page; e.File == FileMemory && page < e.Page+e.Count; page++ {
			hot[page] = true
		}
	}
	return hot
}
