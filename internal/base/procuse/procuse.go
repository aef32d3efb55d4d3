// Package procuse says what a process uses.
package procuse

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Use is what a process has used so far. Sizes are in bytes.
type Use struct {
	CPU time.Duration
	// Proportional divides each page among the processes that map it. Private is
	// what no file holds, swapped or not.
	Proportional, Private int64
}

// Of measures the process with this id.
func Of(pid int) (use Use, err error) {
	var spent unix.Timespec
	if err := unix.ClockGettime(^int32(pid)<<3|2, &spent); err != nil { // its CPU clock
		return use, fmt.Errorf("measuring process %d: %w", pid, err)
	}
	use.CPU = time.Duration(spent.Nano())
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	for line := range strings.Lines(string(maps)) {
		var key string
		var kib int64
		if _, err := fmt.Sscan(line, &key, &kib); err == nil && key == "Pss:" {
			use.Proportional = kib << 10
		} else if key == "Anonymous:" || key == "Swap:" {
			use.Private += kib << 10
		}
	}
	return use, err
}

// Resident returns the memory that a process has of its own, and that it maps of
// files, or zeros if it has ended. Unlike Of, it walks no page tables.
func Resident(pid int) (private, shared int64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	var size, resident int64
	_, _ = fmt.Sscan(string(text), &size, &resident, &shared)
	page := int64(os.Getpagesize())
	return (resident - shared) * page, shared * page
}
