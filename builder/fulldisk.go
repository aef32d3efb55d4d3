package builder

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
)

// blameDisk puts a full disk in place of whatever failure it showed as, so that
// neither the recipe nor the template is blamed for it.
func (j *job) blameDisk(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil && errors.Is(err, context.Canceled) || errors.Is(err, ErrInvalid) && !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	if stage, ok := errors.AsType[*StageError](err); ok {
		stage.Err = j.blameDisk(ctx, stage.Err)
		return err
	}
	err = diskspace.Explain(err, j.dirs.Cache, j.dirs.Data)
	if errors.Is(err, syscall.ENOSPC) {
		j.result.Gates = slices.DeleteFunc(j.result.Gates, func(g Gate) bool { return !g.Passed })
	}
	return err
}
