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
	u := must(must(snapshotfmt.Open(t.Context(), source, tpl.Manifest)).NewUnpacker(t.Context(), dir, opts))
	t.Cleanup(func() { u.Close() })
	tpl.Store.Traffic()
	return u
}

func pass(context.Context) error { return nil }

func requirePage(t *testing.T, dir string, want *snapshotfmt.Bundle, name string, page int64) {
	t.Helper()
	a, b := must(os.ReadFile(filepath.Join(dir, name))), must(os.ReadFile(want.Path(name)))
	if !bytes.Equal(a[page*pageSize:][:pageSize], b[page*pageSize:][:pageSize]) {
		t.Errorf("page %d of %s is wrong", page, name)
	}
}

func TestHotSetComesInAFewReads(t *testing.T) {
	tpl, dir := snapshottest.New(t, snapshottest.Options{Pages: 1024}), t.TempDir()
	u := newUnpacker(t, tpl, dir, snapshotfmt.UnpackOptions{}, pass)
	check(u.FetchHot(t.Context()))
	for _, e := range append(tpl.Hot, snapshotfmt.Extent{File: snapshotfmt.FileVMState, Count: 1}, snapshotfmt.Extent{File: snapshotfmt.FileScratch, Count: 2}) {
		check(u.Fetch(t.Context(), e.File, e.Page*pageSize, e.Count*pageSize))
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
		waiters.Go(func() { check(u.Fetch(t.Context(), snapshotfmt.FileMemory, (100+i)*pageSize, pageSize)) })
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
	journal := must(os.Create(filepath.Join(t.TempDir(), "journal")))
	defer journal.Close()
	opts, down := snapshotfmt.UnpackOptions{Journal: journal}, errors.New("the store is down")
	var failing atomic.Bool
	first := newUnpacker(t, tpl, dir, opts, func(context.Context) error {
		if failing.Load() {
			return down
		}
		return nil
	})
	check(first.Fetch(t.Context(), snapshotfmt.FileMemory, 0, 1024*pageSize))
	failing.Store(true)
	if err := first.Fill(t.Context()); !errors.Is(err, down) {
		t.Fatalf("got %v", err)
	}
	check(first.Close())

	var done, total int64
	opts.Progress = func(d, t int64) { done, total = d, t }
	second := newUnpacker(t, tpl, dir, opts, pass)
	check(second.Fill(t.Context()))
	snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, nil), tpl.Bundle)
	packs := tpl.Stats.Total - tpl.Stats.Index - tpl.Stats.Hashes
	if read := tpl.Store.Traffic().ReadBytes; first.Downloaded()+read != packs || done != read || total != read {
		t.Errorf("read %d and then %d of %d bytes; progress ended at %d of %d", first.Downloaded(), read, packs, done, total)
	}
}

func TestMemoryNextToTheHotSetComesWithItButDiskDoesNot(t *testing.T) {
	tpl := snapshottest.New(t, snapshottest.Options{Pages: 1024})
	u := newUnpacker(t, tpl, t.TempDir(), snapshotfmt.UnpackOptions{}, pass)
	check(u.FetchHot(t.Context()))
	tpl.Store.Traffic()
	for i, e := range []snapshotfmt.Extent{tpl.Hot[0], tpl.Hot[2]} { // the second is a copy of the disk
		check(u.Fetch(t.Context(), e.File, (e.Page+e.Count)*pageSize, pageSize))
		if reads := tpl.Store.Traffic().Reads; reads != i {
			t.Errorf("the page after %+v took %d requests, want %d", e, reads, i)
		}
	}
}
