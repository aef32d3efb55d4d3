package ext4

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sort"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Writer writes one filesystem. It is not safe for concurrent use.
type Writer struct {
	opts        Options
	fixedBlocks uint32 // the filesystem's size, if it is not to follow from the files
	headBlocks  uint32 // kept for the superblock and the group descriptors
	disk        disk
	blocks      allocator
	chunk       []byte
}

// Content is a regular file's data, stored by a Writer. It belongs to one Node.
type Content struct {
	size    int64
	extents []extent
}

// Size is the content's length. A nil Content is empty.
func (c *Content) Size() int64 {
	if c == nil {
		return 0
	}
	return c.size
}

// NewWriter starts a filesystem in f, which must be empty.
func NewWriter(f *os.File, opts Options) (*Writer, error) {
	if opts.Free < 0 || opts.Free > MaxSize {
		return nil, fmt.Errorf("free space of %s is out of range: give at most %s", units.FormatSize(opts.Free), units.FormatSize(MaxSize))
	}
	// Inode tables and the journal add far less than an eighth.
	most := blocksFor(MaxData + opts.Free)
	return newWriter(f, opts, most+most/8), nil
}

func newWriter(f *os.File, opts Options, mostBlocks uint32) *Writer {
	w := &Writer{opts: opts, disk: disk{file: f}, chunk: make([]byte, 128<<10)}
	w.headBlocks = 1 + descriptorBlocks(ceilDiv(mostBlocks, bitsPerBlock))
	w.blocks.extend(w.headBlocks)
	return w
}

// Store writes the next size bytes of r into the filesystem. Blocks of zeros
// become holes.
func (w *Writer) Store(r io.Reader, size int64) (*Content, error) {
	if size < 0 || size > MaxSize {
		return nil, fmt.Errorf("a file of %d bytes is out of range", size)
	}
	c := &Content{size: size}
	for offset := int64(0); offset < size; offset += int64(len(w.chunk)) {
		n, err := io.ReadFull(r, w.chunk[:min(int64(len(w.chunk)), size-offset)])
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err == nil {
			padded := w.chunk[:ceilDiv(n, blockSize)*blockSize]
			clear(padded[n:])
			w.storeSparse(c, uint32(offset/blockSize), padded)
			err = w.check()
		}
		if err != nil {
			return nil, errors.Join(err, w.Discard(c))
		}
	}
	return c, nil
}

func (w *Writer) check() error {
	if w.fixedBlocks == 0 && w.blocks.end > MaxData/blockSize {
		return fmt.Errorf("the files are over the limit of %s", units.FormatSize(MaxData))
	}
	return w.disk.err
}

// storeSparse adds to c those of data's blocks that are not zero.
func (w *Writer) storeSparse(c *Content, logical uint32, data []byte) {
	for start := 0; start < len(data); {
		end := start
		for end < len(data) && !isZero(data[end:end+blockSize]) {
			end += blockSize
		}
		w.storeBlocks(c, logical+uint32(start/blockSize), data[start:end])
		start = end + blockSize
	}
}

func (w *Writer) storeBlocks(c *Content, logical uint32, data []byte) {
	for len(data) > 0 {
		start, count := w.blocks.take(uint32(min(len(data), writeSize) / blockSize))
		w.disk.write(start, data[:count*blockSize])
		c.add(extent{logical, start, count})
		logical, data = logical+count, data[count*blockSize:]
	}
}

// storeBlock writes one block of metadata and returns its number.
func (w *Writer) storeBlock(data []byte) uint32 {
	block, _ := w.blocks.take(1)
	w.disk.write(block, data)
	return block
}

// Discard erases content that the tree will not name, and frees its space.
func (w *Writer) Discard(c *Content) error {
	if c == nil {
		return nil
	}
	for _, e := range c.extents {
		w.disk.erase(e.start, e.count)
		w.blocks.release(e.start, e.count)
	}
	*c = Content{}
	return w.disk.err
}

// Open reads stored content back. Between calls that write, any number of
// goroutines may open and read.
func (w *Writer) Open(c *Content) (*io.SectionReader, error) {
	if len(w.disk.pending) > 0 {
		if err := w.disk.flush(); err != nil {
			return nil, err
		}
	}
	if c == nil {
		c = &Content{}
	}
	return io.NewSectionReader(contentReader{w.disk.file, c.extents}, 0, c.size), nil
}

type contentReader struct {
	file    *os.File
	extents []extent
}

func (r contentReader) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	end := offset + int64(len(p))
	first := sort.Search(len(r.extents), func(i int) bool {
		return int64(r.extents[i].logical+r.extents[i].count)*blockSize > offset
	})
	for _, e := range r.extents[first:] {
		base := int64(e.logical) * blockSize
		if base >= end {
			break
		}
		from, to := max(base, offset), min(base+int64(e.count)*blockSize, end)
		if _, err := r.file.ReadAt(p[from-offset:to-offset], int64(e.start)*blockSize+from-base); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}
