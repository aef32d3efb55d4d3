package snapshotfmt

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"
)

// UnpackOptions are all optional.
type UnpackOptions struct {
	// Have names files that are already whole in the directory.
	Have []string
	// Seeds have pages to copy, in place of downloading them.
	Seeds []Seed
	// Journal records which frames have been written. With it, an unpack resumes
	// where one with the same Have stopped, and several processes can share the
	// work. Nothing is flushed, so drop it if the machine may have lost power.
	// Without it, the files start empty.
	Journal Journal
	// Background makes Fill use few, small requests, and give way to Fetch.
	Background bool
	// Progress is told how many bytes have been downloaded, of those that were
	// missing at the start. Calls do not overlap.
	Progress func(done, total int64)
}

// Seed is another template, unpacked. Its files are trusted to match it:
// [Bundle.Verify] on the result shows whether they did.
type Seed struct {
	Template *Template
	Bundle   *Bundle
}

// Journal is a file, empty at first.
type Journal interface {
	io.ReaderAt
	io.WriterAt
}

// Unpack writes the template's files, sparse, into an existing directory.
// After an error they are incomplete.
func (t *Template) Unpack(ctx context.Context, dir string, opts UnpackOptions) (*Bundle, error) {
	u, err := t.NewUnpacker(ctx, dir, opts)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(u.Fill(ctx), u.Close()); err != nil {
		return nil, err
	}
	return BundleIn(dir, t.Config), nil
}

// Unpacker writes a template's files piece by piece, in any order. What has not
// been fetched yet reads as zeros, so call Fetch before reading. It is safe for
// concurrent use, and concurrent calls share their requests.
type Unpacker struct {
	*layout
	template *Template
	opts     UnpackOptions
	files    [fileCount]*os.File
	locals   []localFile
	decoder  *zstd.Decoder
	buffers  sync.Pool
	isRemote []bool // by frame
	hotRuns  []run

	// Transfers outlive the calls that start them, since others may be waiting.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	urgent  atomic.Int32 // calls that Fill gives way to
	filling atomic.Int32 // calls of Fill

	mu                sync.Mutex
	done              []bool      // by frame
	transfers         []*transfer // by frame, while it is being transferred
	queue             [][]int     // the frames of each transfer that waits for a worker
	workers           int
	downloaded, total int64
}

type localFile struct {
	*os.File
	size int64
}

// NewUnpacker reads the index and creates the files in an existing directory.
// Its transfers end with ctx.
func (t *Template) NewUnpacker(ctx context.Context, dir string, opts UnpackOptions) (*Unpacker, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	var have [fileCount]bool
	for file, name := range fileNames {
		have[file] = slices.Contains(opts.Have, name)
	}
	u := &Unpacker{
		layout: newLayout(ix, have), template: t, opts: opts,
		isRemote: make([]bool, len(ix.frames)), done: make([]bool, len(ix.frames)), transfers: make([]*transfer, len(ix.frames)),
	}
	u.buffers.New = func() any { return new(frameBuffers) }
	u.decoder, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))
	if err != nil {
		return nil, err
	}
	u.ctx, u.cancel = context.WithCancel(ctx)
	if err := u.open(ctx, dir); err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

func (u *Unpacker) open(ctx context.Context, dir string) error {
	for file, name := range u.template.Config.FileNames() {
		var err error
		if path := filepath.Join(dir, name); u.have[file] {
			err = u.openLocal(path, u.template, u.ix, file)
		} else {
			u.files[file], err = createSized(path, u.template.Config.Files[name].Size, u.opts.Journal != nil)
		}
		if err != nil {
			return err
		}
	}
	for _, seed := range u.opts.Seeds {
		ix, err := seed.Template.index(ctx)
		for file := 0; file < len(seed.Template.Config.FileNames()) && err == nil; file++ {
			err = u.openLocal(seed.Bundle.Path(fileNames[file]), seed.Template, ix, file)
		}
		if err != nil {
			return fmt.Errorf("reusing template %s: %w", seed.Template.Manifest.Digest, err)
		}
	}
	if err := u.readJournal(); err != nil {
		return err
	}
	for i := range u.ix.frames {
		u.isRemote[i] = u.remote(i)
		u.done[i] = u.done[i] || len(u.piecesOf(i)) == 0
		if u.mustDownload(i) {
			u.total += int64(u.ix.frames[i].size)
		}
	}
	hot := u.urgentFrames()
	u.hotRuns = u.ix.runs(hotShape, func(i int) bool { return hot[i] && u.mustDownload(i) })
	return nil
}

func (u *Unpacker) openLocal(path string, t *Template, ix *index, file int) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	u.locals = append(u.locals, localFile{f, t.Config.Files[fileNames[file]].Size})
	u.addLocal(uint32(len(u.locals)), ix, file)
	return nil
}

func createSized(path string, size int64, keep bool) (*os.File, error) {
	if !keep {
		// Not O_TRUNC: the old file may have other names, or a VM running on it.
		if err := os.Remove(path); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil && info.Size() != size {
		err = f.Truncate(size)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Downloaded is the number of bytes of packs that have been unpacked so far.
func (u *Unpacker) Downloaded() int64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.downloaded
}

// Close ends the transfers and closes the files.
func (u *Unpacker) Close() error {
	u.mu.Lock()
	u.cancel() // under the lock, so that no transfer starts after it
	u.mu.Unlock()
	u.running.Wait()
	u.decoder.Close()
	var err error
	for _, f := range u.files {
		if f != nil {
			err = errors.Join(err, f.Close())
		}
	}
	for _, f := range u.locals {
		f.Close()
	}
	return err
}
