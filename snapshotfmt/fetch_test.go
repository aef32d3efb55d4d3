package snapshotfmt_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// gatedSource asks before each read of a pack.
type gatedSource struct {
	*snapshottest.Store
	gate func(context.Context) error
}

func (s gatedSource) ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	if length >= 0 {
		if err := s.gate(ctx); err != nil {
			return nil, err
		}
	}
	return s.Store.ReadBlob(ctx, d, offset, length)
}

func newUnpacker(t *testing.T, tpl *snapshottest.Template, dir string, opts snapshotfmt.UnpackOptions, gate func(context.Context) error) *snapshotfmt.Unpacker {
	source := gatedSource{tpl.Store, gate}
	u := fatal.Must(fatal.Must(snapshotfmt.Open(t.Context(), source, tpl.Manifest)).NewUnpacker(t.Context(), dir, opts))
	t.Cleanup(func() { u.Close() })
	tpl.Store.Traffic()
	return u
}

func pass(context.Context) error { return nil }

func requirePage(t *testing.T, dir string, want *snapshotfmt.Bundle, name string, page int64) {
	t.Helper()
	a, b := fatal.Must(os.ReadFile(filepath.Join(dir, name))), fatal.Must(os.ReadFile(want.Path(name)))
	if !bytes.Equal(a[page*pageSize:][:pageSize], b[page*pageSize:][:pageSize]) {
		t.Errorf("page %d of %s is wrong", page, name)
	}
}

func TestHotSetComesInAFewReads(t *testing.T) {
	tpl, dir := snapshottest.New(t, snapshottest.Options{Pages: 1024}), t.TempDir()
	u := newUnpacker(t, tpl, dir, snapshotfmt.UnpackOptions{}, pass)
	fatal.Check(u.FetchHot(t.Context()))
	for _, e := range append(tpl.Hot, snapshotfmt.Extent{File: snapshotfmt.FileVMState, Count: 1}, snapshotfmt.Extent{File: snapshotfmt.FileScratch, Count: 2}) {
		fatal.Check(u.Fetch(t.Context(), e.File, e.Page*pageSize, e.Count*pageSize))
		requirePage(t, dir, tpl.Bundle, e.File, e.Page+e.Count-1)
	}
	got, s := tpl.Store.Traffic(), tpl.Stats
	if got.Reads != 2 || got.Reads != s.HotRequests || got.ReadBytes != s.HotBytes || s.HotBytes > s.Total/10 {
		t.Errorf("read %+v, with stats %+v", got, s)
	}
}

func TestConcurrentMissesShareOneRequest(t *testing.T) {
	tpl, dir, release := snapshottest.New(t, snapshottest.Options{Pages: 1024}), t.TempDir(), make(chan struct{})
	u := newUnpacker(t, tpl, dir, snapshotfmt.UnpackOptions{}, func(context.Context) error { <-release; return nil })

	// One caller gives up, which must not end the others' request.
	impatient, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := u.Fetch(impatient, snapshotfmt.FileRootfs, 100*pageSize, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	var waiters sync.WaitGroup
	for i := range int64(8) {
		waiters.Go(func() { fatal.Check(u.Fetch(t.Context(), snapshotfmt.FileMemory, (100+i)*pageSize, pageSize)) })
	}
	close(release)
	waiters.Wait()
	requirePage(t, dir, tpl.Bundle, snapshotfmt.FileMemory, 107)
	if reads := tpl.Store.Traffic().Reads; reads != 1 {
		t.Errorf("made %d requests", reads)
	}
}

func TestJournalResumesAnUnpack(t *testing.T) {
	tpl, dir := snapshottest.New(t, snapshottest.Options{Pages: 1024}), t.TempDir()
	journal := fatal.Must(os.Create(filepath.Join(t.TempDir(), "journal")))
	defer journal.Close()
	opts, down := snapshotfmt.UnpackOptions{Journal: journal}, errors.New("the store is down")
	var failing atomic.Bool
	first := newUnpacker(t, tpl, dir, opts, func(context.Context) error {
		if failing.Load() {
			return down
		}
		return nil
	})
	fatal.Check(first.Fetch(t.Context(), snapshotfmt.FileMemory, 0, 1024*pageSize))
	failing.Store(true)
	if err := first.Fill(t.Context()); !errors.Is(err, down) {
		t.Fatalf("got %v", err)
	}
	fatal.Check(first.Close())

	var done, total int64
	opts.Progress = func(d, t int64) { done, total = d, t }
	second := newUnpacker(t, tpl, dir, opts, pass)
	fatal.Check(second.Fill(t.Context()))
	snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, nil), tpl.Bundle)
	packs := tpl.Stats.Total - tpl.Stats.Index - tpl.Stats.Hashes
	if read := tpl.Store.Traffic().ReadBytes; first.Downloaded()+read != packs || done != read || total != read {
		t.Errorf("read %d and then %d of %d bytes; progress ended at %d of %d", first.Downloaded(), read, packs, done, total)
	}
}

// hotAt returns an unpacker that has fetched the hot set. The first quarter of
// the memory is a copy of the disk.
func hotAt(t *testing.T, pages int, hot ...snapshotfmt.Extent) (*snapshottest.Store, *snapshotfmt.Unpacker) {
	store, bundle := new(snapshottest.Store), snapshottest.NewBundle(t, snapshottest.Options{Pages: pages})
	packed := fatal.Must(snapshotfmt.Pack(t.Context(), bundle, store, snapshotfmt.PackOptions{Hot: hot}))
	u := newUnpacker(t, &snapshottest.Template{Store: store, Manifest: packed.Manifest}, t.TempDir(), snapshotfmt.UnpackOptions{}, pass)
	fatal.Check(u.FetchHot(t.Context()))
	store.Traffic()
	return store, u
}

func memoryAt(page, count int64) snapshotfmt.Extent {
	return snapshotfmt.Extent{File: snapshotfmt.FileMemory, Page: page, Count: count}
}

func TestWhatComesWithTheHotSet(t *testing.T) {
	for name, c := range map[string]struct {
		hot   []snapshotfmt.Extent
		page  int64
		reads int
	}{
		"memory next to it":            {[]snapshotfmt.Extent{memoryAt(256, 24)}, 287, 0},
		"not copies of the disk":       {[]snapshotfmt.Extent{memoryAt(0, 24)}, 24, 1},
		"the fullest block first":      {[]snapshotfmt.Extent{memoryAt(256, 1), memoryAt(320, 24)}, 350, 0},
		"no more than a third as much": {[]snapshotfmt.Extent{memoryAt(256, 1), memoryAt(320, 24)}, 287, 1},
		"no more than a share of all":  {[]snapshotfmt.Extent{memoryAt(0, 256), memoryAt(256, 3), memoryAt(320, 2), memoryAt(384, 1)}, 415, 1},
		"as much as that share allows": {[]snapshotfmt.Extent{memoryAt(0, 256), memoryAt(256, 3), memoryAt(320, 2), memoryAt(384, 1)}, 351, 0},
	} {
		t.Run(name, func(t *testing.T) {
			store, u := hotAt(t, 1024, c.hot...)
			fatal.Check(u.Fetch(t.Context(), snapshotfmt.FileMemory, c.page*pageSize, pageSize))
			if reads := store.Traffic().Reads; reads != c.reads {
				t.Errorf("page %d took %d requests, want %d", c.page, reads, c.reads)
			}
		})
	}
}

func TestMissInTheGuestsCacheReadsNoneOfTheRestOfTheDisk(t *testing.T) {
	const pages = 64
	store, u := hotAt(t, pages)
	fatal.Check(u.Fetch(t.Context(), snapshotfmt.FileMemory, 0, pageSize))
	if got := store.Traffic().ReadBytes; got/pageSize != pages/4 {
		t.Errorf("read %d bytes, and the guest has %d pages of the disk", got, pages/4)
	}
}

func TestMissReadsOnBothSidesOnlyDuringAFill(t *testing.T) {
	const frame, middle = 256 * pageSize, 3000 * pageSize
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 4096})
	readsAround := func(u *snapshotfmt.Unpacker) int {
		for _, offset := range []int64{middle, middle - frame, middle + frame} {
			fatal.Check(u.Fetch(t.Context(), snapshotfmt.FileRootfs, offset, pageSize))
		}
		return tpl.Store.Traffic().Reads
	}
	opts := snapshotfmt.UnpackOptions{Background: true}
	if reads := readsAround(newUnpacker(t, tpl, t.TempDir(), opts, pass)); reads != 3 {
		t.Errorf("with no fill, three frames took %d requests", reads)
	}

	// Both of the fill's requests stall.
	var requests atomic.Int32
	dir, stalled, release, filled := t.TempDir(), make(chan struct{}), make(chan struct{}), make(chan error)
	u := newUnpacker(t, tpl, dir, opts, func(context.Context) error {
		if requests.Add(1) <= 2 {
			stalled <- struct{}{}
			<-release
		}
		return nil
	})
	go func() { filled <- u.Fill(t.Context()) }()
	<-stalled
	<-stalled
	if reads := readsAround(u); reads != 1 {
		t.Errorf("during a fill, three frames took %d requests", reads)
	}
	close(release)
	fatal.Check(<-filled)
	snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, tpl.Bundle.Config), tpl.Bundle)
}
