package firecracker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// history holds every page that has changed since the restore. A Diff has only
// those since the snapshot before it, so each stays open until a later one has
// taken its pages over.
type history struct {
	mu     sync.Mutex
	layers []*layer // oldest first
	// lost says that some change is in no layer, so that the next must be a Full.
	lost bool
	// exact says whether a file's holes tell which pages a Diff has. It is nil until probed.
	exact *bool
}

// layer is the memory file of one snapshot.
type layer struct {
	file *os.File
	size int64
	full bool
	// ranges are those that count, once measured is set.
	ranges   []vmm.Range
	measured bool
	complete bool
}

// probe tries dir's filesystem, once. One that compresses makes holes of written
// zeros, and one with large blocks or huge pages makes zeros of holes.
func (h *history) probe(dir string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.exact != nil {
		return nil
	}
	f, err := os.CreateTemp(dir, "holes")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	page := int64(os.Getpagesize())
	if err := f.Truncate(4 << 20); err != nil {
		return err
	}
	if _, err := f.WriteAt(make([]byte, page), page); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	ranges, err := extents(f)
	if err == nil {
		h.exact = new(slices.Equal(ranges, []vmm.Range{{Offset: page, Length: page}}))
	}
	return err
}

func (h *history) needsFull() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.lost || h.exact == nil || !*h.exact
}

func (h *history) lose() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lost = true
	h.drop(len(h.layers))
}

func (h *history) add(l *layer) *layer {
	h.mu.Lock()
	defer h.mu.Unlock()
	if l.full {
		h.lost = false
		h.drop(len(h.layers))
	}
	h.layers = append(h.layers, l)
	return l
}

func (h *history) close() { h.lose() }

// drop closes the oldest n layers.
func (h *history) drop(n int) {
	for _, l := range h.layers[:n] {
		_ = l.file.Close() // its writes were checked
	}
	h.layers = slices.Delete(h.layers, 0, n)
}

// complete copies into top what only older layers have. base is the memory that
// the VM was restored from. After an error it can be called again.
func (h *history) complete(ctx context.Context, top *layer, base string) ([]vmm.Range, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if top.complete {
		return slices.Clone(top.ranges), nil
	}
	n := slices.Index(h.layers, top)
	if n < 0 {
		return nil, errors.New("the VM has ended, or was saved again since")
	}
	for _, l := range slices.Backward(h.layers[:n+1]) {
		if err := l.measure(ctx, base); err != nil {
			return nil, err
		}
		if err := top.takeOver(ctx, l); err != nil {
			h.lost = h.lost || errors.Is(err, io.EOF) // someone has cut a file short
			return nil, err
		}
	}
	top.complete = true
	h.drop(n)
	return slices.Clone(top.ranges), nil
}

// takeOver copies the pages of an older layer that l lacks.
func (l *layer) takeOver(ctx context.Context, older *layer) error {
	missing := without(older.ranges, l.ranges)
	buf := make([]byte, 256<<10)
	for _, r := range missing {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		n, err := io.CopyBuffer(io.NewOffsetWriter(l.file, r.Offset), io.NewSectionReader(older.file, r.Offset, r.Length), buf)
		if err != nil || n < r.Length {
			return cmp.Or(err, io.EOF)
		}
	}
	all := slices.SortedFunc(slices.Values(slices.Concat(l.ranges, missing)), func(a, b vmm.Range) int { return cmp.Compare(a.Offset, b.Offset) })
	l.ranges = nil
	for _, r := range all {
		l.ranges = launch.Extend(l.ranges, r)
	}
	return nil
}

// without returns the parts of a that are not in b. Both are sorted.
func without(a, b []vmm.Range) (rest []vmm.Range) {
	for _, r := range a {
		for start := r.Offset; start < r.End(); {
			for len(b) > 0 && b[0].End() <= start {
				b = b[1:]
			}
			if len(b) > 0 && b[0].Offset <= start {
				start = b[0].End()
				continue
			}
			end := r.End()
			if len(b) > 0 {
				end = min(end, b[0].Offset)
			}
			rest, start = append(rest, vmm.Range{Offset: start, Length: end - start}), end
		}
	}
	return rest
}

func (l *layer) measure(ctx context.Context, base string) (err error) {
	switch {
	case l.measured:
	case l.full:
		l.ranges, err = l.compare(ctx, base)
	default:
		l.ranges, err = extents(l.file)
	}
	l.measured = err == nil
	return err
}

func extents(f *os.File) (ranges []vmm.Range, err error) {
	for r, err := range sparse.Data(f) {
		if err != nil {
			return nil, err
		}
		ranges = launch.Extend(ranges, r)
	}
	return ranges, nil
}

// compare finds the pages of a Full that differ from base, and frees the others.
func (l *layer) compare(ctx context.Context, base string) (ranges []vmm.Range, err error) {
	const page, step = 4 << 10, 1 << 20
	whole := []vmm.Range{{Length: l.size}}
	old, err := os.Open(base)
	if errors.Is(err, os.ErrNotExist) {
		return whole, nil
	} else if err != nil {
		return nil, err
	}
	defer old.Close()
	was, is := make([]byte, step), make([]byte, step)
	for offset := int64(0); offset < l.size; offset += step {
		_, errWas := old.ReadAt(was, offset)
		_, errIs := l.file.ReadAt(is, offset)
		if err := cmp.Or(errWas, errIs, context.Cause(ctx)); err != nil {
			return nil, err
		}
		for i := int64(0); i < step; i += page {
			if !bytes.Equal(was[i:i+page], is[i:i+page]) {
				ranges = launch.Extend(ranges, vmm.Range{Offset: offset + i, Length: page})
			}
		}
	}
	for _, r := range without(whole, ranges) {
		// Where there are no holes, the file just stays large.
		_ = unix.Fallocate(int(l.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, r.Offset, r.Length)
	}
	return ranges, nil
}
