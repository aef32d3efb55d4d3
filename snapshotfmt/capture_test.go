package snapshotfmt_test

import (
	"os"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestCapturesOfCapturesPassTheLimitOnPacks(t *testing.T) {
	const depth, size = 132, snapshotfmt.PageSize
	tpl := snapshottest.New(t, snapshottest.Options{Pages: depth})
	template, files := tpl.Open(t), *tpl.Bundle
	memory := fatal.Must(os.OpenFile(files.Memory, os.O_WRONLY, 0))
	defer memory.Close()
	for page := range int64(depth) { // each leaves a pack that all later ones need
		files.Config = template.Config
		fatal.Must(memory.WriteAt(snapshottest.Noise(uint64(page), 20, size), page*size))
		// The template's file has that page too early, but only its other pages may be read.
		packed := fatal.Must(snapshotfmt.PackCapture(t.Context(), &snapshotfmt.Capture{
			Config: template.Config, Template: &files, VMState: files.VMState, Scratch: files.Scratch,
			Pages: files.Memory, Changed: []snapshotfmt.Extent{{File: snapshotfmt.FileMemory, Page: page, Count: 1}},
		}, tpl.Store, snapshotfmt.CaptureOptions{Base: fatal.Must(template.LoadBase(t.Context()))}))
		if packed.Stats.New > 8*size {
			t.Fatalf("at depth %d: %+v", page, packed.Stats)
		}
		template = fatal.Must(snapshotfmt.Open(t.Context(), tpl.Store, packed.Manifest))
	}
	unpacked := fatal.Must(template.Unpack(t.Context(), t.TempDir(), snapshotfmt.UnpackOptions{}))
	snapshottest.RequireSameFiles(t, unpacked, &files)
	fatal.Check(unpacked.Verify(t.Context()))
}

func TestCaptureThatNamesPagesItLacksIsRefused(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 16})
	template, files := tpl.Open(t), *tpl.Bundle
	files.Config = template.Config
	memory := func(page, count int64) snapshotfmt.Extent {
		return snapshotfmt.Extent{File: snapshotfmt.FileMemory, Page: page, Count: count}
	}
	for _, changed := range [][]snapshotfmt.Extent{
		{memory(15, 2)}, {memory(-1, 2)}, {memory(0, 0)}, {memory(1<<52, 1)}, {memory(1, 1), memory(0, 1)}, {memory(0, 3)},
		{{File: snapshotfmt.FileRootfs, Count: 1}},
	} {
		capture := &snapshotfmt.Capture{
			Config: files.Config, Template: &files, VMState: files.VMState, Scratch: files.Scratch,
			Pages: files.VMState, Changed: changed, // under two pages
		}
		if _, err := snapshotfmt.PackCapture(t.Context(), capture, tpl.Store, snapshotfmt.CaptureOptions{}); err == nil {
			t.Errorf("%v was packed", changed)
		}
	}
}

func TestMissInALargeSnapshotDoesNotReadItsWholeHotSet(t *testing.T) {
	const pages = 12 << 10
	tpl := snapshottest.New(t, snapshottest.Options{Pages: pages})
	template, files := tpl.Open(t), *tpl.Bundle
	config := *template.Config
	files.Config, config.Sandbox = template.Config, &snapshotfmt.Sandbox{ID: "a"}
	// The guest has read all of its image.
	packed := fatal.Must(snapshotfmt.PackCapture(t.Context(), &snapshotfmt.Capture{
		Config: &config, Template: &files, VMState: files.VMState, Scratch: files.Scratch,
		Pages: files.Rootfs, Changed: []snapshotfmt.Extent{{File: snapshotfmt.FileMemory, Count: pages}},
	}, tpl.Store, snapshotfmt.CaptureOptions{Base: fatal.Must(template.LoadBase(t.Context()))}))
	u := fatal.Must(fatal.Must(snapshotfmt.Open(t.Context(), tpl.Store, packed.Manifest)).NewUnpacker(t.Context(), t.TempDir(), snapshotfmt.UnpackOptions{}))
	defer u.Close()
	tpl.Store.Traffic()
	fatal.Check(u.Fetch(t.Context(), snapshotfmt.FileMemory, (pages-1000)*snapshotfmt.PageSize, 1))
	if got := tpl.Store.Traffic(); got.ReadBytes > 2<<20 {
		t.Errorf("a miss took %+v", got)
	}
	fatal.Check(u.FetchHot(t.Context()))
	if got := u.Downloaded(); got < pages*snapshotfmt.PageSize {
		t.Errorf("the hot set took only %d bytes", got)
	}
}
