// Package prefetch reads a bundle's files into the page cache ahead of a guest.
package prefetch

import (
	"context"
	"encoding/binary"
	"io"
	"math"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// A hot file is the hot set without the index around it, which would take
// longer to decode than a restore can spare. Each record is a byte (0 for the
// memory, 1 for the rootfs) and two little-endian uint32: a page and a count.
const hotRecordSize = 9

func hotFileNames() []string { return []string{snapshotfmt.FileMemory, snapshotfmt.FileRootfs} }

// Encode returns a hot file's bytes.
func Encode(hot snapshotfmt.HotSet) (records []byte) {
	for _, extent := range hot {
		if file := slices.Index(hotFileNames(), extent.File); file >= 0 {
			records = binary.LittleEndian.AppendUint32(append(records, byte(file)), uint32(extent.Page))
			records = binary.LittleEndian.AppendUint32(records, uint32(extent.Count))
		}
	}
	return records
}

// Hot asks the kernel to read a bundle's hot set into the page cache, in
// order of first use. It is only advice, so it reports nothing. Run it beside
// the restore.
func Hot(bundle snapshotfmt.Bundle, hotFile string) {
	records, _ := os.ReadFile(hotFile)
	if len(records) < hotRecordSize {
		return
	}
	var fds []int
	for _, name := range hotFileNames() {
		fd, err := unix.Open(bundle.Path(name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return
		}
		defer unix.Close(fd)
		fds = append(fds, fd)
	}
	extent := func(i int) (fd int, offset, length int64) {
		record := records[i*hotRecordSize:]
		r := decodeRange(record)
		return fds[record[0]&1], r.Offset, r.Length
	}

	// Thousands of calls would take a core from a restore that needs none.
	const samples = 32
	extents, warm := len(records)/hotRecordSize, true
	for i := 1; i <= samples && warm; i++ {
		fd, offset, _ := extent((extents - 1) * i / samples)
		warm = resident(fd, offset)
	}
	for i := 0; i < extents && !warm; i++ {
		readAhead(extent(i))
	}
}

// Ranges asks the kernel to read parts of a file into the page cache.
func Ranges(f *os.File, ranges []sparse.Range) {
	for _, r := range ranges {
		readAhead(int(f.Fd()), r.Offset, r.Length)
	}
}

// HotMemory returns about the first size bytes of memory that a hot file lists,
// if it can be read.
func HotMemory(hotFile string, size int64) (ranges []sparse.Range) {
	records, _ := os.ReadFile(hotFile)
	for r := range slices.Chunk(records, hotRecordSize) {
		if len(r) == hotRecordSize && r[0] == 0 && size > 0 {
			ranges = append(ranges, decodeRange(r))
			size -= ranges[len(ranges)-1].Length
		}
	}
	return ranges
}

func decodeRange(record []byte) sparse.Range {
	page, count := binary.LittleEndian.Uint32(record[1:]), binary.LittleEndian.Uint32(record[5:])
	return sparse.Range{Offset: int64(page) * snapshotfmt.PageSize, Length: int64(count) * snapshotfmt.PageSize}
}

func resident(fd int, offset int64) bool {
	size := os.Getpagesize()
	page, err := unix.Mmap(fd, offset&^int64(size-1), size, unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return false
	}
	defer unix.Munmap(page) //nolint:errcheck // it was just mapped
	var state byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&page[0])), uintptr(size), uintptr(unsafe.Pointer(&state)))
	return errno == 0 && state&1 == 1
}

func readAhead(fd int, offset, length int64) {
	// The kernel drops whatever is past its readahead window.
	const window = 128 << 10
	for end := offset + length; offset < end; offset += window {
		_ = unix.Fadvise(fd, offset, min(window, end-offset), unix.FADV_WILLNEED)
	}
}

// All is Hot for every byte of a bundle's files.
func All(ctx context.Context, bundle snapshotfmt.Bundle) {
	for _, name := range bundle.Config.FileNames() {
		f, err := os.Open(bundle.Path(name))
		if err != nil {
			continue
		}
		for r, err := range sparse.Data(f) {
			const step = 16 << 20
			for offset := r.Offset; offset < r.End() && err == nil && ctx.Err() == nil; offset += step {
				readAhead(int(f.Fd()), offset, min(step, r.End()-offset))
			}
		}
		f.Close()
	}
}

// ReadMemory returns a memory file's hot ranges, once they are in the page cache.
func ReadMemory(ctx context.Context, memory, hotFile string) []sparse.Range {
	f, err := os.Open(memory)
	if err != nil {
		return nil // the VMM reports it
	}
	defer f.Close()
	hot := HotMemory(hotFile, math.MaxInt64)
	for i := 0; i < len(hot) && ctx.Err() == nil; i++ {
		_, _ = io.Copy(io.Discard, io.NewSectionReader(f, hot[i].Offset, hot[i].Length))
	}
	return hot
}
