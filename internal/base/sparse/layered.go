package sparse

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"sort"
)

// Layered reads as Base with the Changed ranges of Top laid over it. There, a
// hole in Top is zeros.
type Layered struct {
	Base, Top io.ReaderAt
	// Changed must pass CheckRanges.
	Changed []Range
}

// ReadAt implements io.ReaderAt.
func (l *Layered) ReadAt(buf []byte, offset int64) (n int, err error) {
	next := l.Changed[sort.Search(len(l.Changed), func(i int) bool { return l.Changed[i].End() > offset }):]
	for n < len(buf) && err == nil {
		at, from, end := offset+int64(n), l.Base, offset+int64(len(buf))
		switch {
		case len(next) == 0:
		case at < next[0].Offset:
			end = min(end, next[0].Offset)
		default:
			from, end, next = l.Top, min(end, next[0].End()), next[1:]
		}
		var got int
		got, err = from.ReadAt(buf[n:end-offset], at)
		n += got
	}
	return n, err
}

// CheckRanges returns an error unless ranges are ascending, apart, not empty,
// and within size.
func CheckRanges(ranges []Range, size int64) error {
	var end int64
	for _, r := range ranges {
		if r.Offset < end || r.Length <= 0 || r.Length > size-r.Offset {
			return fmt.Errorf("the range of %d bytes at %d is empty, out of order, or past the file's %d bytes", r.Length, r.Offset, size)
		}
		end = r.End()
	}
	return nil
}

// Union sorts ranges, and joins those that are at most gap bytes apart.
func Union(ranges []Range, gap int64) (joined []Range) {
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) }) {
		if n := len(joined) - 1; n >= 0 && r.Offset <= joined[n].End()+gap {
			joined[n].Length = max(joined[n].End(), r.End()) - joined[n].Offset
		} else {
			joined = append(joined, r)
		}
	}
	return joined
}

// Without returns the parts of r that are in none of the ascending ranges.
func (r Range) Without(ranges []Range) (rest []Range) {
	offset := r.Offset
	for _, cut := range ranges[sort.Search(len(ranges), func(i int) bool { return ranges[i].End() > offset }):] {
		if cut.Offset >= r.End() {
			break
		}
		if cut.Offset > offset {
			rest = append(rest, Range{offset, cut.Offset - offset})
		}
		offset = cut.End()
	}
	if offset < r.End() {
		rest = append(rest, Range{offset, r.End() - offset})
	}
	return rest
}
