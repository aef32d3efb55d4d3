package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/procuse"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/room"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// settleTime keeps the bookkeeping of a claim away from the claim itself.
	settleTime = 20 * time.Millisecond
	// An entry that has not changed is written again after mendTime, in case the ledger was deleted.
	mendTime = time.Minute
)

var errFilling = errors.New("it was filling that disk")

// yield ends a sandbox that nobody has claimed.
func (s *supervisor) yield(reply answer) {
	if !s.spec.Warm || s.phase != starting && s.phase != warm && s.phase != stopping {
		reply(nil, errkind.Mark(errors.New("the sandbox is in use"), errkind.ErrConflict))
		return
	}
	if s.phase != stopping {
		s.asked = errkind.Mark(errors.New("it gave way to a start, for lack of room"), errkind.ErrNoRoom)
	}
	s.atEnd = append(s.atEnd, func(error) { reply(nil, nil) })
	s.stop(nil)
}

// followUse keeps the sandbox's entry in the ledger true, and its rank among the
// kernel's victims, and stops it before it fills a disk.
func (s *supervisor) followUse(vm realMachine) {
	entry, claimed, pause := s.spec.Needs(s.resources.ID), s.claimed, quietTime
	if entry.Warm {
		vm.Expend(true)
	}
	var reported room.Entry
	var reportedAt time.Time
	var guards []*diskGuard
	for {
		select {
		case <-s.ctx.Done():
			return
		case name := <-claimed:
			claimed, pause, guards = nil, settleTime, s.guardDisks(name)
			continue
		case <-time.After(pause):
		}
		if entry.Warm && claimed == nil {
			entry.Warm = false
			vm.Expend(false)
		}
		pause = hostCheckInterval
		for _, guard := range guards {
			next, err := guard.look()
			if err != nil {
				s.fail(ending{err, sandbox.CauseDisk})
				return
			}
			pause = min(pause, next)
		}
		own, _ := procuse.Resident(os.Getpid())
		private, shared := procuse.Resident(vm.pid)
		// Rounded up, so that a sandbox at rest writes nothing.
		round := func(n int64) int64 { return (n + units.MiB - 1) &^ (units.MiB - 1) }
		entry.Private, entry.Shared, entry.Disk, entry.Measured = round(own+private), round(shared), round(allocated(s.disk)), true
		if (entry != reported || time.Since(reportedAt) > mendTime) && room.Report(s.ctx, s.spec.Dirs, entry) == nil {
			reported, reportedAt = entry, time.Now()
		}
	}
}

func allocated(f *os.File) int64 {
	info, err := f.Stat()
	if err != nil {
		return 0
	}
	return info.Sys().(*syscall.Stat_t).Blocks * 512
}

// guardDisks covers the files that a guest can make grow.
func (s *supervisor) guardDisks(stateVolume string) []*diskGuard {
	files := []*os.File{s.disk}
	if stateVolume != "" {
		if f, err := os.Open(volume.Path(s.spec.Dirs.Volumes(), stateVolume)); err == nil {
			files = append(files, f)
		}
	}
	var guards []*diskGuard
	for _, f := range files {
		guards = append(guards, &diskGuard{dir: filepath.Dir(f.Name()), from: allocated(f), measure: func() (held, free int64, ok bool) {
			_, free, ok = diskspace.Measure(fmt.Sprintf("/proc/self/fd/%d", f.Fd())) // its name may have gone with the cache
			return allocated(f), free, ok
		}})
	}
	return guards
}

const (
	// On a low disk, a guest may take no more than it leaves. One that has taken
	// less than smallGrowth is not what fills a disk.
	smallGrowth = 8 * units.MiB
	// fastestWrite, in bytes a second, says how soon a disk could be full.
	fastestWrite = 4 * units.GiB
	shortestLook = 20 * time.Millisecond
)

// diskGuard follows one sparse file of a guest's. Guests' disks may add up to more
// than the host's, and once that is full, every guest's writes fail. It blames
// only growth on a disk that is low, so a large guest at rest is never stopped for
// its neighbour.
type diskGuard struct {
	dir     string
	measure func() (held, free int64, ok bool)
	// from is what the file held when the disk was last not low, and last at the last look.
	from, last int64
}

// look returns when to look again, or why the guest must stop.
func (g *diskGuard) look() (time.Duration, error) {
	held, free, ok := g.measure()
	if !ok {
		return hostCheckInterval, nil
	}
	growing := held > g.last
	if g.last = held; free >= diskspace.Low {
		g.from = held
	}
	if taken := held - g.from; growing && taken > max(free, smallGrowth) {
		return 0, fmt.Errorf("no space is left on the disk that holds %s for this sandbox: %w (it took %s, and left others %s): free some, or use a larger disk",
			g.dir, errFilling, units.FormatSize(taken), units.FormatSize(free))
	}
	return max(shortestLook, time.Duration(min(float64(free)/float64(fastestWrite), 60)*float64(time.Second))), nil
}
