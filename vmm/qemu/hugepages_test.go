package qemu

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyTheChosenMappingGetsHugePages(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
		t.Skip("this kernel has no transparent huge pages")
	}
	const large = 4 << 30
	mapping, err := unix.Mmap(-1, 0, large, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mapping) }()
	for _, chosen := range []int64{noMapping, 1 << 30, large} {
		for _, size := range []int64{2 << 20, 1 << 30, large} {
			_, err := withHugePagesOnlyFor(chosen, func() (int, error) { return 0, unix.Madvise(mapping[:size], unix.MADV_HUGEPAGE) })
			if (err == nil) != (size == chosen) {
				t.Errorf("with %d chosen, the advice for %d bytes gave %v", chosen, size, err)
			}
		}
	}
}
