package lazyfs

import (
	"cmp"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Recording notes which pages of a bundle are read.
type Recording struct {
	// Bundle is the one to restore, with vmm.Restore.SmallPages set.
	Bundle snapshotfmt.Bundle

	mount *mounted
	mu    sync.Mutex
	pages pageList
}

// Record mounts bundle at dir, which it creates, for one clone. Its error wraps
// ErrUnavailable where there is no FUSE. If this process is killed, Unmount
// clears dir.
func Record(bundle *snapshotfmt.Bundle, dir string) (*Recording, error) {
	if err := Available(); err != nil {
		return nil, err
	}
	r := &Recording{Bundle: through(dir, *bundle)}
	var err error
	if r.mount, err = mount(dir, bundle, r.note); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Recording) note(name string, offset, length int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for n := offset / snapshotfmt.PageSize; n*snapshotfmt.PageSize < offset+length; n++ {
		r.pages.add(page{name, n})
	}
	return nil
}

// Hot returns the pages read so far, in order of first use.
func (r *Recording) Hot() snapshotfmt.HotSet {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.pages.extents)
}

// Close unmounts. Stop the clone first.
func (r *Recording) Close() error { return r.mount.close() }

// Merge joins the recordings of several clones. A page takes the earliest place
// that any of them gave it.
func Merge(sets ...snapshotfmt.HotSet) snapshotfmt.HotSet {
	type use struct {
		snapshotfmt.Extent
		after int64 // this many pages of its recording
	}
	var uses []use
	for _, set := range sets {
		var after int64
		for _, e := range set {
			uses = append(uses, use{e, after})
			after += e.Count
		}
	}
	slices.SortStableFunc(uses, func(a, b use) int { return cmp.Compare(a.after, b.after) })
	var merged pageList
	for _, u := range uses {
		for n := range u.Count {
			merged.add(page{u.File, u.Page + n})
		}
	}
	return merged.extents
}

type page struct {
	file   string
	number int64
}

// pageList holds pages once each, in the order in which they were added.
type pageList struct {
	has     map[page]bool
	extents snapshotfmt.HotSet
}

func (l *pageList) add(p page) {
	if l.has[p] {
		return
	}
	if l.has == nil {
		l.has = make(map[page]bool)
	}
	l.has[p] = true
	l.extents = l.extents.With(p.file, p.number)
}
