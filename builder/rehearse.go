package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/vm/probe"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// recordings is how many clones are recorded as they run the check. They differ by a few
// percent, and each page that one misses costs a cold start a round trip.
const recordings = 2

// rehearse restores the snapshot and runs the check before anything is stored.
// It records the hot set in some clones, and times others.
func (b *build) rehearse(ctx context.Context) error {
	return b.stage(ctx, "rehearsal", 0, func(ctx context.Context, stage *Stage) error {
		if err := b.recordHotSet(ctx, stage); err != nil {
			return unfit(ctx, err)
		}
		timed := 1
		if b.opts.Limits.MaxRestore > 0 {
			timed = defaultClones
		}
		for range cmp.Or(b.opts.Clones, timed) {
			err := b.withClone(ctx, "rehearsal", b.cloneSpec(*b.bundle), func(c *clone) error {
				if len(b.result.Clones) > 0 {
					return nil
				}
				return b.exercise(ctx, c, stage) // nothing could be recorded
			})
			if err != nil {
				return unfit(ctx, err)
			}
		}
		stage.Note = fmt.Sprintf("restored in %s", b.result.RestoreTime().Round(time.Millisecond))
		return b.gateRestore(b.opts.Limits.MaxRestore)
	})
}

func (b *build) cloneSpec(bundle snapshotfmt.Bundle) launch.Spec {
	spec := launch.Spec{Driver: b.driver, Bundle: bundle}
	spec.Options.Allow = b.opts.cloneAllow()
	return spec
}

func (b *build) recordHotSet(ctx context.Context, stage *Stage) error {
	uses := slices.Repeat([]func(*clone) error{func(c *clone) error { return b.exercise(ctx, c, stage) }}, recordings)
	if url := b.bundle.Config.ReadyURL; url != "" {
		// A request from outside takes other paths than one from the check. It has
		// a clone of its own, so that the check finds the server as it was.
		uses = append(uses, func(c *clone) error {
			_ = probe.HTTP(c.Dial, url)(ctx) // only the check says whether a clone is sound
			return nil
		})
	}
	var sets []snapshotfmt.HotSet
	for i, use := range uses {
		recording, err := lazyfs.Record(b.bundle, filepath.Join(b.work.Path, fmt.Sprint("recording-", i)))
		if errors.Is(err, lazyfs.ErrUnavailable) {
			b.warn("the template has no hot set, so lazy and cold starts will be slow: %v", err)
			return nil
		}
		if err != nil {
			return err
		}
		spec := b.cloneSpec(recording.Bundle)
		spec.SmallPages = true
		err = b.withClone(ctx, "rehearsal", spec, func(c *clone) error {
			err := use(c)
			sets = append(sets, recording.Hot())
			return err
		})
		if closeErr := recording.Close(); err != nil || closeErr != nil {
			return cmp.Or(err, closeErr)
		}
	}
	b.hot = lazyfs.Merge(sets...)
	return nil
}

// exercise does in a clone what its users will do first: run a command, and
// whatever the check does.
func (b *build) exercise(ctx context.Context, c *clone, stage *Stage) error {
	if err := touchExec(ctx, c.vm); err != nil || c.config.Check == nil {
		return err
	}
	what := "that of the base"
	if b.recipe.Check != nil {
		what = b.place(b.recipe.Check)
	}
	err := b.check(ctx, c, what, stage)
	if err != nil {
		b.offerShell(ctx, c.Client, c.command(c.config.Check), err)
	}
	return err
}

// touchExec takes the agent and the kernel through an exec. With no shell in the
// image, one that fails at the last step touches much the same pages.
func touchExec(ctx context.Context, v vm) error {
	ctx, cancel := withDeadline(ctx, shortStage)
	defer cancel()
	_, err := v.Exec(ctx, guest.Command{Argv: []string{shell, "-c", "echo"}})
	if errors.Is(err, fs.ErrNotExist) {
		_, err = v.Exec(ctx, guest.Command{Argv: []string{os.DevNull}})
	}
	if _, refused := errors.AsType[*wire.Failure](err); err != nil && !refused {
		return fmt.Errorf("running a command in a clone: %w", v.explain(err))
	}
	return nil
}
