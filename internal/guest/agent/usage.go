package agent

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func (a *agent) usage(*call) (wire.Record, error) {
	var disk unix.Statfs_t
	memory, memoryErr := os.ReadFile(proc.Procfs + "/meminfo")
	cpus, cpusErr := os.ReadFile(proc.Procfs + "/stat")
	const tick = 10 * time.Millisecond
	var user, nice, system, idle, waiting, irq, softIRQ time.Duration
	_, err := fmt.Sscanf(string(cpus), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ)
	if err = errors.Join(memoryErr, cpusErr, err, unix.Statfs(a.mounts.root.dir, &disk)); err != nil {
		return nil, err
	}
	size := func(name string) (kib int64) {
		_, line, _ := strings.Cut("\n"+string(memory), "\n"+name+":")
		_, _ = fmt.Sscan(line, &kib) // a missing line counts as nothing
		return kib << 10
	}
	return &wire.Usage{
		CPUs: strings.Count(string(cpus), "\ncpu"), CPUBusy: (user + nice + system + irq + softIRQ) * tick, CPUIdle: (idle + waiting) * tick,
		Memory: size("MemTotal"), MemoryAvailable: size("MemAvailable"), MemoryCached: size("Cached"),
		Disk: int64(disk.Blocks) * disk.Bsize, DiskUsed: int64(disk.Blocks-disk.Bfree) * disk.Bsize,
	}, nil
}
