// Package room admits a sandbox only if its host can hold it.
//
// The processes of a home share a ledger, with an entry for each sandbox that its
// supervisor keeps true. So a start reads one small file and a few of the kernel's
// figures, however many sandboxes run. The ledger errs on the safe side: an entry
// may outlast its sandbox, until someone needs the room.
package room

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/vmm"
)

// Node is a home and its limits.
type Node struct {
	Dirs   home.Dirs
	Limits sandbox.Limits
	// Jail is set if VMMs are jailed, and so are outside this process's cgroup.
	Jail *vmm.Jail

	// root is a test's stand-in for /.
	root string
}

// The resources, as indexes of amounts.
const (
	sandboxes = iota
	cpus
	memory
	disk
)

type amounts [4]int64

func (n Node) configured() amounts {
	return amounts{int64(n.Limits.Sandboxes), int64(n.Limits.CPUs), n.Limits.Memory, n.Limits.Disk}
}

// limits returns what entries may take together. What they hold now is part of
// that, though the machine no longer has it spare.
func (n Node) limits(entries []Entry, s spare) amounts {
	limits := amounts{unknown, unknown, s.memory, s.disk}
	for _, e := range entries {
		if e.Measured {
			limits[memory] += e.Private
			limits[disk] += e.Disk
		}
	}
	for i, limit := range n.configured() {
		limits[i] = max(0, min(limits[i], cmp.Or(limit, unknown)))
	}
	return limits
}

// sum returns what the entries that count take. The pages of a memory file are
// counted once, as the most that any of its clones maps.
func (n Node) sum(entries []Entry, counts func(Entry) bool) (sum amounts) {
	shared := map[int64]int64{}
	for _, e := range entries {
		if e.ID != "" && counts(e) {
			for i, amount := range n.needs(e, 1) {
				sum[i] += amount
			}
			shared[e.Template] = max(shared[e.Template], e.Shared)
		}
	}
	for _, pages := range shared {
		sum[memory] += pages
	}
	return sum
}

func (n Node) needs(e Entry, count int64) amounts {
	least := sandbox.Room{Overcommit: n.Limits.Overcommit}.MemoryFor(e.Memory)
	return amounts{count, count * e.CPUs, count * max(least, e.Private), count * e.Disk}
}

func inUse(e Entry) bool { return !e.Warm || e.pending }

func anyone(Entry) bool { return true }

// Measure describes the node now.
func (n Node) Measure(ctx context.Context) (r sandbox.Room, err error) {
	if err := cmp.Or(os.MkdirAll(n.Dirs.Data, 0o700), dropDead(ctx, n.Dirs)); err != nil {
		return r, err
	}
	spare := n.spare()
	r.Overcommit = cmp.Or(n.Limits.Overcommit, sandbox.DefaultOvercommit)
	err = withLedger(ctx, n.Dirs, os.O_CREATE, func(l *ledger) error {
		limits, used, all := n.limits(l.entries, spare), n.sum(l.entries, inUse), n.sum(l.entries, anyone)
		for i, resource := range []*sandbox.Resource{&r.Sandboxes, &r.CPUs, &r.Memory, &r.Disk} {
			*resource = sandbox.Resource{Limit: limits[i], Used: used[i], Waiting: all[i] - used[i], Free: max(0, limits[i]-used[i])}
			if limits[i] == unknown {
				resource.Limit, resource.Free = sandbox.Unlimited, sandbox.Unlimited
			}
		}
		return nil
	})
	return r, err
}

// Check refuses count sandboxes like e as Admit would, but takes no room. It is
// for those who would otherwise do slow work first.
func (n Node) Check(ctx context.Context, e Entry, count int) error {
	if err := os.MkdirAll(n.Dirs.Data, 0o700); err != nil {
		return err
	}
	return n.decide(ctx, func(l *ledger, s spare) error {
		return n.refuse(n.limits(l.entries, s), n.sum(l.entries, inUse), n.needs(e, int64(count)))
	})
}

// decide asks again, with the dead gone, before it refuses.
func (n Node) decide(ctx context.Context, ask func(*ledger, spare) error) error {
	once := func() error {
		spare := n.spare()
		return withLedger(ctx, n.Dirs, os.O_CREATE, func(l *ledger) error { return ask(l, spare) })
	}
	if err := once(); !errors.Is(err, errkind.ErrNoRoom) {
		return err
	}
	if err := dropDead(ctx, n.Dirs); err != nil {
		return err
	}
	return once()
}

// Refill takes room for a pool's sandbox, as Admit does, but only what is vacant.
// It leaves memory and disk for one more: a pool that filled the last gap would
// lose that sandbox to the next change in the machine's use.
func (n Node) Refill(ctx context.Context, e Entry) error {
	need := n.needs(e, 1)
	return n.decide(ctx, func(l *ledger, s spare) error {
		s.memory, s.disk = s.memory-need[memory], s.disk-need[disk]
		if err := n.refuse(n.limits(l.entries, s), n.sum(l.entries, anyone), need); err != nil {
			return err
		}
		return l.put(e)
	})
}

// Admit takes room for a sandbox whose directory is locked, or refuses. Either way
// the caller must Leave in the end. If that makes room, it calls yield for waiting
// sandboxes, one by one, to end each unless it has just been claimed.
func (n Node) Admit(ctx context.Context, e Entry, yield func(id string)) error {
	a := admission{Node: n, entry: e}
	for swept := false; ; swept = true {
		if err := n.decide(ctx, a.try); err != nil || !a.entry.pending {
			return err
		}
		if swept { // the dead go first
			a.asked = append(a.asked, a.next)
			yield(a.next)
		}
		if err := cmp.Or(context.Cause(ctx), dropDead(ctx, n.Dirs)); err != nil {
			return err
		}
	}
}

// admission is one start's way into the ledger.
type admission struct {
	Node
	entry Entry
	// next is the sandbox to give way. Any that was asked to, and is still there, stays.
	next  string
	asked []string
}

// try admits the entry, refuses it, or writes it as pending. That keeps pools, and
// later starts, from the room that it is about to make.
func (a *admission) try(l *ledger, s spare) error {
	others := slices.DeleteFunc(slices.Clone(l.entries), func(other Entry) bool {
		return other.ID == "" || other.ID == a.entry.ID || other.pending && a.entry.pending
	})
	limits, need := a.limits(others, s), a.needs(a.entry, 1)
	lacks := short(limits, a.sum(others, anyone), need) >= 0
	if lacks {
		stays := func(other Entry) bool { return inUse(other) || slices.Contains(a.asked, other.ID) }
		if err := a.refuse(limits, a.sum(others, stays), need); err != nil {
			return err
		}
		a.next = slices.MaxFunc(slices.DeleteFunc(others, stays), func(x, y Entry) int { return cmp.Compare(a.needs(x, 1)[memory], a.needs(y, 1)[memory]) }).ID
	}
	a.entry.pending = lacks
	return l.put(a.entry)
}

// short returns the first resource that lacks room for need, or -1.
func short(limits, used, need amounts) int {
	for i := range need {
		if used[i]+need[i] > limits[i] {
			return i
		}
	}
	return -1
}

// refuse explains why need does not fit, if it does not.
func (n Node) refuse(limits, used, need amounts) error {
	i := short(limits, used, need)
	if i < 0 {
		return nil
	}
	names, configured := [...]string{"sandboxes", "cpus", "memory", "disk"}, n.configured()
	show := func(i int, amount int64) string {
		if i >= memory {
			return units.FormatSize(amount)
		}
		return fmt.Sprint(amount)
	}
	for i, limit := range configured {
		if limit > 0 && need[i] > limit { // no retry would help
			return errkind.Mark(fmt.Errorf("it needs %s of the host's limit on %s, which is %s in all: ask for less, or raise limits.%[2]s in config.yaml",
				show(i, need[i]), names[i], show(i, limit)), errkind.ErrRefused)
		}
	}
	fix := "raise limits." + names[i] + " in config.yaml"
	var also error
	switch {
	case limits[i] == configured[i] && configured[i] > 0:
	case i == memory:
		fix = "give the machine, or this process's cgroup, more memory"
	case i == disk:
		fix, also = "free space on the disk of "+n.Dirs.Cache+" (`sbxpull gc`)", syscall.ENOSPC
	}
	return errkind.Mark(&errkind.NoRoom{Resource: names[i], Detail: fmt.Sprintf("%s needed, and %s of %s taken: try again later, stop or pause a sandbox, or %s",
		show(i, need[i]), show(i, used[i]), show(i, limits[i]), fix)}, also)
}
