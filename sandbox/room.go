package sandbox

import (
	"cmp"
	"fmt"
)

const (
	// DefaultOvercommit counts a guest of 1 GiB as 64 MiB until it holds more,
	// which is a little above what an idle clone does.
	DefaultOvercommit = 16
	// leastMemory is about what a VMM and a supervisor need for any guest.
	leastMemory = 32 << 20
)

// Limits bound what the sandboxes of one home take together, whichever processes
// start them. Zero is no limit but the machine's own memory and disk. They are
// checked when a sandbox starts, and end none that is in use.
type Limits struct {
	// Sandboxes counts those that run or wait in a pool, and CPUs their guests' CPUs.
	Sandboxes, CPUs int
	// Memory and Disk are in bytes, and count what sandboxes hold on the host.
	Memory, Disk int64
	// Overcommit counts each sandbox as at least its guest's memory divided by
	// this. With 1, every guest can use all of its memory. Zero is DefaultOvercommit.
	Overcommit float64
}

// Validate refuses limits that cannot be right.
func (l Limits) Validate() error {
	switch {
	case l.Sandboxes < 0 || l.CPUs < 0 || l.Memory < 0 || l.Disk < 0:
		return fmt.Errorf("%w: a limit is negative: leave it at 0 for none", ErrInvalidOption)
	case l.Overcommit != 0 && !(l.Overcommit >= 1 && l.Overcommit <= 1000):
		return fmt.Errorf("%w: overcommit is from 1 to 1000, not %v", ErrInvalidOption, l.Overcommit)
	}
	return nil
}

// Room says what a host's sandboxes take, and what more it would admit.
type Room struct {
	Sandboxes Resource `json:"sandboxes"`
	CPUs      Resource `json:"cpus"`
	// Memory and Disk are in bytes. Their Limit is the configured one, or what the
	// rest of the machine leaves for sandboxes now if that is less.
	Memory     Resource `json:"memory"`
	Disk       Resource `json:"disk"`
	Overcommit float64  `json:"overcommit"`
}

// Unlimited is the Limit and Free of a Resource that has no limit.
const Unlimited = -1

// Resource is one thing that sandboxes take.
type Resource struct {
	Limit int64 `json:"limit"`
	// Used is for the sandboxes that have a user, and Waiting for those in pools.
	Used    int64 `json:"used"`
	Waiting int64 `json:"waiting"`
	// Free is what a start can have. It includes Waiting, which gives way.
	Free int64 `json:"free"`
}

// Holds reports whether a start can have n more.
func (r Resource) Holds(n int64) bool { return r.Free == Unlimited || n <= r.Free }

// MemoryFor returns what a new sandbox counts as, given its guest's memory.
func (r Room) MemoryFor(guest int64) int64 {
	return max(leastMemory, int64(float64(guest)/cmp.Or(r.Overcommit, DefaultOvercommit)))
}

// Fits reports whether there is room for a guest of this size, for a scheduler
// that chooses among hosts. Only a start takes the room.
func (r Room) Fits(cpus int, memory int64) bool {
	return r.Sandboxes.Holds(1) && r.CPUs.Holds(int64(cpus)) && r.Memory.Holds(r.MemoryFor(memory)) && r.Disk.Holds(1)
}

// Each calls f with every resource, under its name in the configuration.
func (r Room) Each(f func(name string, resource Resource)) {
	f("sandboxes", r.Sandboxes)
	f("cpus", r.CPUs)
	f("memory", r.Memory)
	f("disk", r.Disk)
}
