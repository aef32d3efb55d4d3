package qemu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// mapping is where a QEMU has its guest's memory.
type mapping struct {
	pid         int
	start, size int64
}

// findMapping looks for the one private, writable mapping of a file that has the given size.
func findMapping(pid int, size int64) (mapping, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return mapping{}, err
	}
	for line := range strings.Lines(string(maps)) {
		if !strings.Contains(line, " rw-p 00000000 ") {
			continue
		}
		var start, end, inode uint64
		var device string
		if _, err := fmt.Sscanf(line, "%x-%x rw-p 00000000 %s %d", &start, &end, &device, &inode); err == nil && inode != 0 && int64(end-start) == size {
			return mapping{pid, int64(start), size}, nil
		}
	}
	return mapping{}, fmt.Errorf("process %d does not map the guest's memory: if QEMU is behind a script, that must exec it", pid)
}

// written returns the pages that are no longer the file's. Yama does not restrict this.
func (m mapping) written() ([]vmm.Range, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", m.pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	ranges, err := m.scan(pagemap)
	if errors.Is(err, unix.ENOTTY) { // before Linux 6.7
		return m.walk(pagemap)
	}
	return ranges, err
}

// scan asks the kernel, which skips what was never touched.
func (m mapping) scan(pagemap *os.File) (ranges []vmm.Range, err error) {
	const (
		pagemapScan            = 0xc0606610
		file, present, swapped = 1 << 2, 1 << 3, 1 << 4
	)
	found := make([]struct{ start, end, categories uint64 }, 2048)
	var pin runtime.Pinner
	pin.Pin(&found[0])
	defer pin.Unpin()
	arg := struct { // struct pm_scan_arg
		size, flags, start, end, walkEnd, vec, vecLen, maxPages uint64
		inverted, all, anyOf, returned                          uint64
	}{
		start: uint64(m.start), end: uint64(m.start + m.size),
		vec: uint64(uintptr(unsafe.Pointer(&found[0]))), vecLen: uint64(len(found)),
		inverted: file, all: file, anyOf: present | swapped,
	}
	arg.size = uint64(unsafe.Sizeof(arg))
	for ; arg.start < arg.end; arg.start = arg.walkEnd {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&arg)))
		if errno != 0 {
			return nil, os.NewSyscallError("PAGEMAP_SCAN", errno)
		}
		for _, r := range found[:n] {
			ranges = launch.Extend(ranges, vmm.Range{Offset: int64(r.start) - m.start, Length: int64(r.end - r.start)})
		}
	}
	return ranges, nil
}

// walk reads an entry for every page.
func (m mapping) walk(pagemap *os.File) (ranges []vmm.Range, err error) {
	const (
		entry                  = 8
		file, swapped, present = 1 << 61, 1 << 62, 1 << 63
	)
	page := int64(os.Getpagesize())
	buf := make([]byte, 256<<10)
	for offset := int64(0); offset < m.size; {
		entries := buf[:min(int64(len(buf)), (m.size-offset)/page*entry)]
		if _, err := pagemap.ReadAt(entries, (m.start+offset)/page*entry); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, offset = entries[entry:], offset+page {
			if bits := binary.NativeEndian.Uint64(entries); bits&(present|swapped) != 0 && bits&file == 0 {
				ranges = launch.Extend(ranges, vmm.Range{Offset: offset, Length: page})
			}
		}
	}
	return ranges, nil
}
