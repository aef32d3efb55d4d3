package redact

import (
	"bytes"
	"io"
	"os"
	"slices"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

const (
	pageSize = 4096
	// leastSplit is the shortest value that is searched for in halves. The halves
	// of a shorter one meet by chance.
	leastSplit = 8
)

// PageSearch looks for secrets in a guest's memory and disks. What is one string
// to a program may lie in two pages that are far apart, so it also finds a value
// whose start ends one page and whose rest begins any other.
type PageSearch struct {
	set    *Set
	values []splitValue
	buf    []byte
}

type splitValue struct {
	secret
	// halves has a bit for each half that was seen, by the length of the first.
	halves []byte
}

// Pages begins a search, which may span several files.
func (s *Set) Pages() *PageSearch {
	p := &PageSearch{set: new(Set)}
	if s == nil {
		return p
	}
	for _, whole := range s.searched {
		// A longer value could span three pages, so each stretch of it counts.
		size := len(whole.value)
		if size > pageSize {
			size = pageSize / 2
		}
		for start := 0; start < len(whole.value); start += size {
			part := secret{whole.id, whole.value[min(start, len(whole.value)-size):][:size]}
			if p.set.searched = append(p.set.searched, part); size >= leastSplit {
				p.values = append(p.values, splitValue{part, make([]byte, size)})
			}
		}
	}
	return p
}

// Scan returns a *LeakError if the ranges of r, with all that was scanned before,
// hold a secret. With no secret to search for, it reads nothing.
func (p *PageSearch) Scan(r io.ReaderAt, ranges []sparse.Range) error {
	if len(p.set.searched) == 0 {
		return nil
	}
	if p.buf == nil {
		p.buf = make([]byte, 256*pageSize)
	}
	scanner := p.set.Scanner()
	for _, span := range ranges {
		for offset := span.Offset &^ (pageSize - 1); offset < span.End(); offset += int64(len(p.buf)) {
			data := p.buf[:min(int64(len(p.buf)), span.End()-offset)]
			if _, err := r.ReadAt(data, offset); err != nil {
				return err
			}
			if _, err := scanner.Write(data); err != nil {
				return err
			}
			for page := range slices.Chunk(data, pageSize) {
				for i := range p.values {
					if p.values[i].completedBy(page) {
						return &LeakError{p.values[i].id}
					}
				}
			}
		}
	}
	return nil
}

func (v *splitValue) completedBy(page []byte) bool {
	const first, second = 1, 2
	for n := 1; n < len(v.value); n++ {
		if v.value[n-1] == page[len(page)-1] && bytes.HasSuffix(page, v.value[:n]) {
			v.halves[n] |= first
		}
		if v.value[n] == page[0] && bytes.HasPrefix(page, v.value[n:]) {
			v.halves[n] |= second
		}
		if v.halves[n] == first|second {
			return true
		}
	}
	return false
}

// ScanFile is Scan for all but the holes of a file.
func (p *PageSearch) ScanFile(path string) error {
	if len(p.set.searched) == 0 {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	var ranges []sparse.Range
	for r, err := range sparse.Data(f) {
		if err != nil {
			return err
		}
		ranges = append(ranges, r)
	}
	return p.Scan(f, ranges)
}
