package snapshotfmt

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
)

// Base is an earlier template whose packs a new one may refer to.
type Base struct {
	manifest *Manifest
	ix       *index
	hashes   [][]byte // of each pack
}

// hash returns that of a slot in frame i.
func (b *Base) hash(i int, slot uint32) []byte {
	pack := int(b.ix.frames[i].pack)
	first, _ := b.ix.packSlots(pack)
	return b.hashes[pack][(slot-first)*hashSize:][:hashSize]
}

// LoadBase reads the template's index and page hashes, and none of its packs.
// What is packed on the result is no more to be trusted than this template.
func (t *Template) LoadBase(ctx context.Context) (*Base, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	base := &Base{manifest: t.Manifest, ix: ix, hashes: make([][]byte, len(ix.packs))}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i, desc := range t.Manifest.hashes {
		group.Go(func() (err error) {
			base.hashes[i], err = readBlob(ctx, t.source, "page hashes", desc)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return base, nil
}

// When an inherited page is stored again. docs/format.md gives the reasons.
const (
	// A run of inherited hot pages stays if this much of it is wanted, and it is
	// large or among the largest few.
	hotRunUse    = 0.75
	largeHotRun  = 8 << 20
	smallHotRuns = 3
	// A pack goes when less than this much of it is in use.
	leastPackUse = 0.125
	// Beyond that, packs go until unused bytes are this much of the used ones.
	mostUnused = 0.08
	// sparePacks is how many more packs than its size calls for a template may
	// inherit, and mostInherited what always leaves room for new ones.
	sparePacks    = 16
	mostInherited = maxPacks - 15
)

// inherit finds the pages that the base already stores, and chooses those that
// stay where they are. It returns the base's packs that are still needed.
func (p *plan) inherit(base *Base) []int {
	p.findInBase(base)
	p.gatherHot(base.ix)
	return p.keepPacks(base, choosePacks(base, p.packUse(base.ix), p.guessNewBytes()))
}

// keepPacks lists the packs that keep marks, and stores the others' pages again.
func (p *plan) keepPacks(base *Base, keep []bool) []int {
	p.storeAgain(func(c *content) bool { return !keep[base.ix.frames[c.baseFrame].pack] })
	var kept []int
	for pack, ok := range keep {
		if ok {
			kept = append(kept, pack)
		}
	}
	return kept
}

// findInBase matches only pages that the base's files use, not all that its
// packs hold: a host that has the base then has every page that is inherited.
func (p *plan) findInBase(base *Base) {
	for file := range fileCount {
		for at := range base.ix.allPages(file) {
			p.match(base, at.frame, at.slot)
		}
	}
}

// match inherits the page in one of the base's slots, if it is needed.
func (p *plan) match(base *Base, frame int, slot uint32) {
	if id, ok := p.ids[pageHash(base.hash(frame, slot))]; ok {
		c := &p.contents[id]
		c.inherited, c.stable, c.slot, c.baseFrame = true, true, slot, uint32(frame)
	}
}

func (p *plan) storeAgain(which func(*content) bool) {
	for i := range p.contents {
		if c := &p.contents[i]; c.inherited && which(c) {
			c.inherited = false
		}
	}
}

// gatherHot keeps the hot set in a few runs, by storing again those of its
// inherited pages that are scattered.
func (p *plan) gatherHot(ix *index) {
	wanted := make([]int, len(ix.frames))
	for _, id := range p.hot {
		if c := &p.contents[id]; c.inherited {
			wanted[c.baseFrame]++
		}
	}
	type candidate struct {
		run
		useful int64
	}
	var candidates []candidate
	for _, r := range ix.runs(hotShape, func(i int) bool { return wanted[i] > 0 }) {
		c := candidate{run: r}
		for i := r.first; i < r.end; i++ {
			c.useful += ix.frames[i].pageCost(wanted[i])
		}
		if float64(c.useful) >= hotRunUse*float64(ix.runSize(r)) {
			candidates = append(candidates, c)
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(b.useful, a.useful) })
	stays := make([]bool, len(ix.frames))
	for rank, c := range candidates {
		if rank < smallHotRuns || c.useful >= largeHotRun {
			for i := c.first; i < c.end; i++ {
				stays[i] = true
			}
		}
	}
	p.storeAgain(func(c *content) bool { return c.hot && !stays[c.baseFrame] })
}

// packUse estimates how many bytes of each of the base's packs are inherited.
func (p *plan) packUse(ix *index) []int64 {
	pages := make([]int, len(ix.frames))
	for i := range p.contents {
		if c := &p.contents[i]; c.inherited {
			pages[c.baseFrame]++
		}
	}
	used := make([]int64, len(ix.packs))
	for i, n := range pages {
		if f := &ix.frames[i]; n > 0 {
			used[f.pack] += max(1, f.pageCost(n))
		}
	}
	return used
}

// guessNewBytes errs low, which errs towards a smaller template.
func (p *plan) guessNewBytes() int64 {
	var n int64
	for i := range p.contents {
		if !p.contents[i].inherited {
			n += PageSize / 8
		}
	}
	return n
}

// choosePacks marks the packs worth keeping, given the bytes used of each.
func choosePacks(base *Base, used []int64, newBytes int64) []bool {
	size := func(pack int) int64 { return base.manifest.packs[pack].Size }
	use := func(pack int) float64 { return float64(used[pack]) / float64(size(pack)) }
	var packs []int
	total, unused := newBytes, int64(0)
	for pack := range used {
		packs = append(packs, pack)
		total, unused = total+used[pack], unused+size(pack)-used[pack]
	}

	// The least used pack frees the most bytes for each one uploaded again.
	slices.SortStableFunc(packs, func(a, b int) int { return cmp.Compare(use(a), use(b)) })
	for len(packs) > 0 && (use(packs[0]) < leastPackUse || float64(unused) > mostUnused*float64(total)) {
		unused -= size(packs[0]) - used[packs[0]]
		packs = packs[1:]
	}

	slices.SortStableFunc(packs, func(a, b int) int { return cmp.Compare(used[b], used[a]) })
	keep := make([]bool, len(used))
	for _, pack := range packs[:min(len(packs), int(total/packSize)+sparePacks, mostInherited)] {
		keep[pack] = true
	}
	return keep
}
