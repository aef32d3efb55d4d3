package builder

import (
	"context"
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	// A guest is idle when it has used less than idleShare of one CPU for idleWindow.
	idleShare  = 0.15
	idleWindow = 500 * time.Millisecond
	// longestSettle is what a server that never rests can add to a build.
	longestSettle = 3 * time.Minute
)

// settle lets a server finish what it does after it first answers. Every clone
// would do the rest again, and every cold host would download the pages for it.
// The wait is at most four times what the recipe's commands took.
func (b *build) settle(ctx context.Context, v vm, took time.Duration) error {
	return b.stage(ctx, "settle", shortStage, func(ctx context.Context, stage *Stage) error {
		idle, err := awaitIdle(ctx, v.Usage, idleWindow, min(4*took, longestSettle))
		if errors.Is(err, errors.ErrUnsupported) { // the agent of an old base
			return nil
		}
		if err == nil && !idle {
			stage.Note = "the guest is still busy, so each sandbox will start busy"
		}
		return v.explain(err)
	})
}

// awaitIdle reports whether the guest became idle within limit. It watches for at least one window.
func awaitIdle(ctx context.Context, usage func(context.Context) (wire.Usage, error), window, limit time.Duration) (bool, error) {
	end := time.Now().Add(limit)
	before, err := usage(ctx)
	if err != nil {
		return false, err
	}
	for {
		if err := pace.Sleep(ctx, window); err != nil {
			return false, err
		}
		after, err := usage(ctx)
		if err != nil {
			return false, err
		}
		if idle := isIdle(before, after); idle || !time.Now().Before(end) {
			return idle, nil
		}
		before = after
	}
}

// isIdle goes by the guest's own account of time, which holds on a busy host too.
func isIdle(before, after wire.Usage) bool {
	busy, idle := after.CPUBusy-before.CPUBusy, after.CPUIdle-before.CPUIdle
	return float64(busy)*float64(after.CPUs) < idleShare*float64(busy+idle)
}
