package snapshotfmt

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

const (
	hashSize = 16
	// scanPages is read at a time: little enough to stay in the CPU's cache.
	scanPages = 64
	// readersPerCore keeps the cores at work while reads wait for the disk.
	readersPerCore = 2
)

// pageHash is the first 128 bits of a page's SHA-256.
type pageHash [hashSize]byte

// scannedFile is an open file with the hashes of its non-zero pages.
type scannedFile struct {
	*os.File
	size   int64
	pages  []uint32 // ascending
	hashes []pageHash

	// modified is its time when it was scanned.
	modified time.Time
	// data, if set, is read in place of the file. Its hashes come from an index,
	// at least in part, so each page is checked as it is read.
	data io.ReaderAt
}

// ReadAt reads the file's contents.
func (f *scannedFile) ReadAt(buf []byte, offset int64) (int, error) {
	if f.data != nil {
		return f.data.ReadAt(buf, offset)
	}
	return f.File.ReadAt(buf, offset)
}

func hashPage(content []byte) pageHash {
	sum := sha256.Sum256(content)
	return pageHash(sum[:hashSize])
}

// Verify hashes the bundle's files and compares them with its config, which
// must come from a template. It finds a changed byte and a file from another
// build alike.
func (b *Bundle) Verify(ctx context.Context) error {
	for _, name := range b.Config.FileNames() {
		f, err := scanFile(ctx, name, b.Path(name))
		if err != nil {
			return err
		}
		f.Close()
		if err := f.matches(name, b.Config.Files[name]); err != nil {
			return err
		}
	}
	return nil
}

func (f *scannedFile) matches(name string, want File) error {
	if got := f.identity(); got != want {
		return corruptf("%s is not this template's %s: its digest is %s, not %s (a snapshot's memory and disks work only together)",
			f.Name(), name, got.Digest, want.Digest)
	}
	return nil
}

func (f *scannedFile) identity() File {
	sum := sha256.New()
	sum.Write(binary.LittleEndian.AppendUint64(nil, uint64(f.size)))
	var record [4 + hashSize]byte
	for i, page := range f.pages {
		binary.LittleEndian.PutUint32(record[:], page)
		copy(record[4:], f.hashes[i][:])
		sum.Write(record[:])
	}
	return File{Size: f.size, Digest: digest.NewDigest(digest.SHA256, sum), Data: int64(len(f.pages)) * PageSize}
}

// scanFile opens and hashes a file, on every core. The caller closes it.
func scanFile(ctx context.Context, name, path string) (*scannedFile, error) {
	return scanRanges(ctx, name, path, sparse.Data)
}

// scanRanges is scanFile for those parts of the file that ranges yields.
func scanRanges(ctx context.Context, name, path string, ranges func(*os.File) iter.Seq2[sparse.Range, error]) (*scannedFile, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	f := &scannedFile{File: file}
	info, err := file.Stat()
	if err == nil {
		f.size, f.modified = info.Size(), info.ModTime()
		err = checkFileSize(name, f.size)
	}
	if err == nil {
		err = f.scan(ctx, ranges(file))
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	return f, nil
}

// section is the part of a file that one worker hashes at a time.
type section struct {
	first, end int64
	pages      []uint32
	hashes     []pageHash
}

func (f *scannedFile) scan(ctx context.Context, ranges iter.Seq2[sparse.Range, error]) error {
	sections, err := f.sections(ranges)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	workers := min(readersPerCore*runtime.GOMAXPROCS(0), len(sections))
	for worker := range workers {
		group.Go(func() error {
			buf := make([]byte, scanPages*PageSize)
			for i := worker; i < len(sections) && ctx.Err() == nil; i += workers {
				if err := f.hashSection(&sections[i], buf); err != nil {
					return err
				}
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	total := 0
	for _, s := range sections {
		total += len(s.pages)
	}
	f.pages, f.hashes = make([]uint32, 0, total), make([]pageHash, 0, total)
	for _, s := range sections {
		f.pages, f.hashes = append(f.pages, s.pages...), append(f.hashes, s.hashes...)
	}
	return nil
}

func (f *scannedFile) sections(ranges iter.Seq2[sparse.Range, error]) ([]section, error) {
	const sectionPages = 16 * scanPages
	var sections []section
	var next int64 // holes may be smaller than a page, so two ranges can share one
	for r, err := range ranges {
		if err != nil {
			return nil, err
		}
		end := pagesIn(min(r.End(), f.size))
		for first := max(next, r.Offset/PageSize); first < end; first += sectionPages {
			sections = append(sections, section{first: first, end: min(first+sectionPages, end)})
		}
		next = end
	}
	return sections, nil
}

func (f *scannedFile) hashSection(s *section, buf []byte) error {
	var zero [PageSize]byte
	for first := s.first; first < s.end; first += scanPages {
		data := buf[:min(scanPages, s.end-first)*PageSize]
		if err := readPages(f.File, f.size, first, data); err != nil {
			return err
		}
		page := uint32(first)
		for content := range slices.Chunk(data, PageSize) {
			if !bytes.Equal(content, zero[:]) {
				if s.pages == nil {
					room := s.end - int64(page)
					s.pages, s.hashes = make([]uint32, 0, room), make([]pageHash, 0, room)
				}
				s.pages, s.hashes = append(s.pages, page), append(s.hashes, hashPage(content))
			}
			page++
		}
	}
	return nil
}

// unchanged reports an error if the file was written to since its scan, which
// would store pages under other pages' hashes.
func (f *scannedFile) unchanged() error {
	if f.modified.IsZero() {
		return nil
	}
	now, err := f.Stat()
	if err == nil && (now.Size() != f.size || !now.ModTime().Equal(f.modified)) {
		err = fmt.Errorf("%s changed while it was being packed", f.Name())
	}
	return err
}

type namedReader interface {
	io.ReaderAt
	Name() string
}

// readPages fills buf from a file of the given size, padding its last page.
func readPages(f namedReader, size, first int64, buf []byte) error {
	n := min(int64(len(buf)), size-first*PageSize)
	clear(buf[n:])
	if _, err := f.ReadAt(buf[:n], first*PageSize); err != nil {
		return fmt.Errorf("reading page %d of %s: %w", first, f.Name(), err)
	}
	return nil
}

func pagesIn(size int64) int64 { return (size + PageSize - 1) / PageSize }
