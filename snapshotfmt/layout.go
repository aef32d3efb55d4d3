package snapshotfmt

import (
	"context"
	"crypto/sha256"
	"slices"
)

// layout is the index turned round for unpacking: for each frame, where its
// pages go, and whether the host has them already.
type layout struct {
	ix *index
	// have marks the files that need no writing.
	have [fileCount]bool
	// Frame i's pieces are pieces[starts[i]:starts[i+1]].
	pieces []piece
	starts []uint32
	// local gives, for each slot, a place on the host that holds its page. It is
	// nil if there is none for any.
	local []localPage
}

// localPage is a page of one of the numbered files that the host has. Numbers
// start at 1, so that the zero value is no page.
type localPage struct{ file, page uint32 }

func newLayout(ix *index, have [fileCount]bool) *layout {
	l := &layout{ix: ix, have: have, starts: make([]uint32, len(ix.frames)+1)}
	l.eachPiece(func(frame int, _ piece) { l.starts[frame+1]++ })
	for i := range ix.frames {
		l.starts[i+1] += l.starts[i]
	}
	l.pieces = make([]piece, l.starts[len(ix.frames)])
	next := slices.Clone(l.starts)
	l.eachPiece(func(frame int, pc piece) {
		l.pieces[next[frame]] = pc
		next[frame]++
	})
	return l
}

func (l *layout) eachPiece(visit func(frame int, pc piece)) {
	for file := range fileCount {
		if !l.have[file] {
			for frame, pc := range l.ix.allPieces(file) {
				visit(frame, pc)
			}
		}
	}
}

func (l *layout) piecesOf(frame int) []piece { return l.pieces[l.starts[frame]:l.starts[frame+1]] }

// addLocal notes that the host has a file of the template whose index is from,
// and will call it number. Equal frames hold equal pages, so no page hashes are
// needed.
func (l *layout) addLocal(number uint32, from *index, file int) {
	if l.local == nil {
		l.local = make([]localPage, l.ix.slots())
	}
	ours := make(map[[sha256.Size]byte]*frame, len(l.ix.frames))
	for i := range l.ix.frames {
		ours[l.ix.frames[i].sum] = &l.ix.frames[i]
	}
	for i, pc := range from.allPieces(file) {
		f := ours[from.frames[i].sum]
		if f == nil || f.pages != from.frames[i].pages {
			continue
		}
		for n := range uint32(pc.count) {
			if place := &l.local[f.slot+uint32(pc.start)+n]; place.file == 0 {
				*place = localPage{number, pc.page + n}
			}
		}
	}
}

// remote reports whether a frame has pages that only the store can give.
func (l *layout) remote(frame int) bool {
	for _, pc := range l.piecesOf(frame) {
		first := l.ix.frames[frame].slot + uint32(pc.start)
		if l.local == nil || slices.Contains(l.local[first:first+uint32(pc.count)], localPage{}) {
			return true
		}
	}
	return false
}

// FetchSize returns the bytes of index and packs that a host must download to
// have t, given that it has the other template, which may be nil.
func (t *Template) FetchSize(ctx context.Context, other *Template) (int64, error) {
	if other != nil && other.Manifest.Digest == t.Manifest.Digest {
		return 0, nil
	}
	ix, err := t.index(ctx)
	if err != nil {
		return 0, err
	}
	var have [fileCount]bool
	for file, name := range fileNames {
		have[file] = other != nil && other.Config.Files[name] == t.Config.Files[name]
	}
	l := newLayout(ix, have)
	if other != nil {
		theirs, err := other.index(ctx)
		if err != nil {
			return 0, err
		}
		for file := range fileCount {
			if l.addLocal(1, theirs, file); have[file] {
				l.addLocal(1, ix, file)
			}
		}
	}
	size := t.Manifest.index.Size
	for _, r := range ix.runs(fillShape, l.remote) {
		size += ix.runSize(r)
	}
	return size, nil
}
