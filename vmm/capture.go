package vmm

import (
	"context"
	"io"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

// Range is a run of bytes in a guest's memory file.
type Range = sparse.Range

// Capturer is a VM that can be saved and then run on. Both drivers' VMs are, if
// they were restored with TrackChanges. Its caller sees to it that nothing is in
// flight on the agent's channel from before Freeze until after Thaw.
//
// A command that the VMM has begun is seen to its end, whatever ctx says, so
// that Thaw can follow. Ending the VM ends them all.
type Capturer interface {
	// Freeze stops the guest, with what it wrote to its drives in their files.
	// After an error it runs on.
	Freeze(ctx context.Context) error
	// Save writes a frozen guest's device state, and changed pages at their own
	// offsets in a sparse file of the memory's size. Neither path may exist; both
	// are on Dir's filesystem. After an error neither exists, and no change is lost.
	Save(ctx context.Context, pages, state string) (Changes, error)
	// Thaw lets the guest run on. If the VMM has cut the channel to the agent, it
	// returns a new one, and otherwise nil.
	Thaw(ctx context.Context) (io.ReadWriteCloser, error)
}

// Changes completes the pages file of a Save, so that it holds every page that had
// changed between the restore and that Save, and returns their ranges, sorted and
// coalesced. Zeros in them are data. Call it before or after Thaw, but before the
// next Save. The file may be renamed or deleted at any time, but a later Save may
// still read those ranges, so they must not be written.
type Changes func(ctx context.Context) ([]Range, error)
