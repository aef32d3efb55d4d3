package agent

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// wipedPerCPU covers what the kernel keeps at hand for a CPU. All free memory
// would take long in a large guest, and make the host allocate it.
const wipedPerCPU = 24 << 20

// wipeFreePages zeroes the free pages that the kernel will hand out next, by
// taking them and giving them back. They hold what was freed last, which a
// template would store and a lazy clone download, only to overwrite it.
// If it fails, the template is a little larger.
func wipeFreePages() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all unix.CPUSet
	var info unix.Sysinfo_t
	if unix.SchedGetaffinity(0, &all) != nil || unix.Sysinfo(&info) != nil {
		return
	}
	defer func() { _ = unix.SchedSetaffinity(0, &all) }()
	size := min(wipedPerCPU, int(info.Freeram)*int(info.Unit)/4/all.Count())
	for cpu := range all.Count() {
		var one unix.CPUSet
		one.Set(cpu)
		_ = unix.SchedSetaffinity(0, &one)
		pages, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return
		}
		// Held to the end, or the next CPU would get the same ones.
		defer func() { _ = unix.Munmap(pages) }()
		_ = unix.Madvise(pages, unix.MADV_NOHUGEPAGE) // huge pages come from memory that was never used
		_ = unix.Madvise(pages, unix.MADV_POPULATE_WRITE)
	}
}
