package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/vm/probe"
)

const (
	firstProbeDelay = 25 * time.Millisecond
	lastProbeDelay  = 500 * time.Millisecond
)

// await tries p until it passes. When ctx ends first, the error has the last
// try's reason too.
func await(ctx context.Context, p probe.Func) error {
	var last error
	delay := backoff.ExponentialBackOff{InitialInterval: firstProbeDelay, Multiplier: 2, MaxInterval: lastProbeDelay}
	for {
		err := p(ctx)
		if err == nil || errors.Is(err, ErrInvalid) {
			return err
		}
		if ctx.Err() == nil {
			last = err
		}
		cause := pace.Sleep(ctx, delay.NextBackOff())
		if cause == nil {
			continue
		} else if _, late := errors.AsType[deadlineError](cause); !late {
			return cause
		}
		if stage, ok := errors.AsType[*StageError](last); ok {
			return withOutput(fmt.Errorf("%w; the last try: %w", cause, stage.Err), stage.Output)
		}
		return fmt.Errorf("%w; the last try: %w", cause, cmp.Or(last, errors.New("no answer")))
	}
}
