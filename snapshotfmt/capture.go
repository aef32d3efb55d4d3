package snapshotfmt

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

// Capture is a running clone of a template, saved as its differences from it.
type Capture struct {
	// Config describes the snapshot. Its Files are ignored.
	Config *Config
	// Template is what the clone was restored from.
	Template *Bundle
	// Pages is a file that holds the Changed pages of memory, at their own offsets.
	Pages string
	// Changed is ascending, and names only FileMemory.
	Changed []Extent
	// VMState, Scratch and Project are whole files. Project may be empty.
	VMState, Scratch, Project string
}

// CaptureOptions are all optional.
type CaptureOptions struct {
	// Base is the capture's template. With it, only the changes are read and
	// stored. Without it, everything is.
	Base *Base
	// Previous, with Base, is an earlier snapshot whose pages are not stored
	// again either. It is passed over if it is damaged or cannot be read.
	Previous *Template
	// Missing returns those of the blobs that the snapshot cannot count on.
	// The template's are then made again from its files, byte for byte if possible.
	Missing func(ctx context.Context, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error)
	// Progress is told how many bytes of new pages have been compressed.
	Progress func(done, total int64)
}

// PackCapture is Pack for a capture. It keeps every inherited page where it is, as
// far as the limit on packs allows, so a host that has the template downloads
// only what is new. The hot set is the template's, and then the changed pages.
func PackCapture(ctx context.Context, c *Capture, sink Sink, opts CaptureOptions) (*Packed, error) {
	if c.Config == nil || c.Template == nil || c.Template.Config == nil {
		return nil, errors.New("packing: the capture lacks a config, or its template")
	}
	p := &packer{sink: sink, opts: PackOptions{Progress: opts.Progress}}
	defer p.close()
	if err := p.scan(ctx, &Bundle{VMState: c.VMState, Scratch: c.Scratch, Project: c.Project}, FileVMState, FileScratch); err != nil {
		return nil, err
	}
	for _, file := range []int{rootfsID, memoryID} {
		var err error
		if p.files[file], err = templateFile(ctx, c.Template, opts.Base, file); err != nil {
			return nil, err
		}
	}
	pages, err := p.files[memoryID].overlay(ctx, c)
	if err != nil {
		return nil, err
	}
	defer pages.Close()

	var nearby HotSet
	if opts.Base != nil {
		p.opts.Hot, nearby = ofTemplate(opts.Base.ix.hot), ofTemplate(opts.Base.ix.nearby)
	}
	p.opts.Hot = withChanged(p.opts.Hot, c.Changed, p.files[memoryID])
	config := *c.Config
	config.Files = nil
	if err := p.makeConfig(config); err != nil {
		return nil, err
	}
	plan := newPlan(p.files)
	plan.nearby = nearby
	plan.markHot(slices.Concat(withRestoreFiles(p.opts.Hot), nearby))
	if opts.Base != nil {
		if err := p.inheritAll(ctx, plan, c.Template, &opts); err != nil {
			return nil, err
		}
	}
	if err := p.writePacks(ctx, plan); err != nil {
		return nil, err
	}
	return p.finish(ctx)
}

// templateFile opens one of a template's files. It reads it only if there is no base.
func templateFile(ctx context.Context, template *Bundle, base *Base, file int) (f *scannedFile, err error) {
	name := fileNames[file]
	if base == nil {
		f, err = scanFile(ctx, name, template.Path(name))
	} else {
		f = base.file(file)
		f.File, err = os.Open(template.Path(name))
	}
	if err != nil {
		return nil, err
	}
	f.data = f.File
	if err := f.matches(name, template.Config.Files[name]); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// overlay lays a capture's changed pages over its template's memory, and returns
// their file, for the caller to close.
func (f *scannedFile) overlay(ctx context.Context, c *Capture) (*os.File, error) {
	changed := make([]sparse.Range, len(c.Changed))
	for i, e := range c.Changed {
		if e.File != FileMemory || min(e.Page, e.Count) < 0 || max(e.Page, e.Count) > f.size/PageSize {
			return nil, fmt.Errorf("the capture names %d pages from page %d of %q, which is not in its memory", e.Count, e.Page, e.File)
		}
		changed[i] = sparse.Range{Offset: e.Page * PageSize, Length: e.Count * PageSize}
	}
	top, err := scanRanges(ctx, FileMemory, c.Pages, func(*os.File) iter.Seq2[sparse.Range, error] {
		return func(yield func(sparse.Range, error) bool) {
			for _, r := range changed {
				if !yield(r, nil) {
					return
				}
			}
		}
	})
	if err != nil {
		return nil, err
	}
	if err := sparse.CheckRanges(changed, min(f.size, top.size)); err != nil {
		top.Close()
		return nil, fmt.Errorf("reading %s: %w", c.Pages, err)
	}

	room := len(f.pages) + len(top.pages)
	pages, hashes := make([]uint32, 0, room), make([]pageHash, 0, room)
	take := func(from *scannedFile, first, end int64) {
		i, _ := slices.BinarySearch(from.pages, uint32(first))
		j, _ := slices.BinarySearch(from.pages, uint32(end))
		pages, hashes = append(pages, from.pages[i:j]...), append(hashes, from.hashes[i:j]...)
	}
	var next int64
	for _, e := range c.Changed {
		take(f, next, e.Page)
		next = e.Page + e.Count
		take(top, e.Page, next)
	}
	take(f, next, pagesIn(f.size))
	f.pages, f.hashes, f.data = pages, hashes, &sparse.Layered{Base: f.File, Top: top.File, Changed: changed}
	return top.File, nil
}

// ofTemplate keeps the extents of the two files that a capture has from its template.
func ofTemplate(set HotSet) HotSet {
	return slices.DeleteFunc(slices.Clone(set), func(e Extent) bool { return e.File != FileMemory && e.File != FileRootfs })
}

// withChanged adds the changed pages that hot lacks, as far as the limit allows.
func withChanged(hot HotSet, changed []Extent, memory *scannedFile) HotSet {
	has := (&index{hot: hot}).hotMemory(pagesIn(memory.size))
	for _, e := range changed {
		for page := e.Page; page < e.Page+e.Count && len(hot) < maxHotExtents/2; page++ {
			if !has[page] {
				hot = hot.With(FileMemory, page)
			}
		}
	}
	return hot
}
