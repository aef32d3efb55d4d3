package room

import (
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// unknown stands for a figure that the kernel does not give. Nothing is refused for it.
const unknown = math.MaxInt64 / 4

// spare is what the machine can give now, less what is kept for its other work.
type spare struct{ memory, disk int64 }

func (n Node) spare() spare {
	s := spare{n.spareMemory(), unknown}
	for _, dir := range []string{n.Dirs.Cache, n.Dirs.Data} { // a new or cleared home has no cache
		if size, free, ok := diskspace.Measure(dir); ok {
			s.disk = free - min(size/128, 64*units.MiB)
			break
		}
	}
	return s
}

// memoryFiles are a version of cgroups' names for its figures.
type memoryFiles struct{ mount, limit, usage, statPrefix string }

// spareMemory is the least that the machine, or any cgroup above a new VMM, has
// free or holds as page cache. Swap is not room.
func (n Node) spareMemory() int64 {
	less := func(free, size int64) int64 { return free - min(size/32, 512*units.MiB) }
	info := n.read("/proc/meminfo")
	total, available := field(info, "MemTotal:")*units.KiB, field(info, "MemAvailable:")*units.KiB
	if total == 0 {
		return unknown
	}
	least := less(available, total)
	files, group := n.cgroup()
	for ; ; group = filepath.Dir(group) {
		dir := files.mount + group + "/"
		if limit := number(n.read(dir + files.limit)); limit > 0 && limit < total {
			stat := n.read(dir + "memory.stat")
			cached := field(stat, files.statPrefix+"active_file ") + field(stat, files.statPrefix+"inactive_file ")
			least = min(least, less(limit-number(n.read(dir+files.usage))+cached, limit))
		}
		if group == "/" {
			return least
		}
	}
}

// cgroup returns where a new VMM's memory is charged. A container may see only the
// end of that path, at the top of the mount.
func (n Node) cgroup() (memoryFiles, string) {
	group := "/"
	for line := range strings.Lines(n.read("/proc/self/cgroup")) {
		if _, path, ok := strings.Cut(line, ":memory:"); ok {
			return memoryFiles{"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}, filepath.Join("/", strings.TrimSpace(path))
		} else if path, ok := strings.CutPrefix(line, "0::"); ok {
			group = strings.TrimSpace(path)
		}
	}
	if n.Jail != nil {
		group = filepath.Join(n.Jail.CgroupParent, "sbxkit")
	}
	return memoryFiles{"/sys/fs/cgroup", "memory.max", "memory.current", ""}, filepath.Join("/", group)
}

// read returns one of the kernel's small files, or nothing. It makes three system
// calls where os.ReadFile makes nine, and those are most of an admission's time.
func (n Node) read(path string) string {
	fd, err := unix.Open(n.root+path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text [4096]byte
	size, _ := unix.Read(fd, text[:])
	return string(text[:max(0, size)])
}

// field returns the number on the line that begins with key, or 0.
func field(text, key string) int64 {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			return number(rest)
		}
	}
	return 0
}

// number returns the number that text begins with, or 0, as for "max".
func number(text string) int64 {
	word, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	n, _ := strconv.ParseInt(word, 10, 64)
	return n
}
