package registry

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

const (
	maxRetryDelay = 10 * time.Second
	maxRetryAfter = time.Minute // the most that a server may ask for
)

// retry calls try until it gives anything but a temporary fault, and names the
// step and the repository in its error.
func (r *repository) retry(ctx context.Context, step string, try func() error) error {
	return r.retryAs(ctx, step+" in "+r.ref.Repository(), try)
}

// ask is retry for a call that has an answer.
func ask[T any](ctx context.Context, r *repository, step string, try func(context.Context) (T, error)) (answer T, err error) {
	err = r.retry(ctx, step, func() error {
		answer, err = try(ctx)
		return err
	})
	return answer, err
}

func (r *repository) retryAs(ctx context.Context, step string, try func() error) error {
	for failures := 1; ; failures++ {
		err := try()
		if err == nil {
			return nil
		}
		if err := r.backOff(ctx, step, failures, err); err != nil {
			return err
		}
	}
}

// backOff waits before the next attempt, or returns why there will be none.
func (r *repository) backOff(ctx context.Context, step string, failures int, fault error) error {
	_, fromSource := errors.AsType[*sourceError](fault) // it has had its own retries
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("%s: %w", step, context.Cause(ctx))
	case fromSource || !errors.Is(fault, ErrTemporary):
		return fmt.Errorf("%s: %w", step, fault)
	case failures >= r.opts.Attempts:
		return fmt.Errorf("%s: %w (attempts: %d)", step, fault, failures)
	}
	delay := r.delay(failures)
	if temporary, ok := errors.AsType[*backend.TemporaryError](fault); ok {
		delay = max(delay, min(temporary.RetryAfter, maxRetryAfter))
	}
	r.log.Warn(fmt.Sprintf("%s: %v; trying again in %v", step, fault, delay.Round(time.Millisecond)))
	if err := pace.Sleep(ctx, delay); err != nil {
		return fmt.Errorf("%s: %w (last fault: %w)", step, err, fault)
	}
	return nil
}

// delay is random, so that a fleet does not come back all at once.
func (r *repository) delay(failures int) (d time.Duration) {
	// Between half of the limit and all of it.
	b := backoff.ExponentialBackOff{
		InitialInterval: min(r.opts.RetryDelay, maxRetryDelay) * 3 / 4, RandomizationFactor: 1.0 / 3,
		Multiplier: 2, MaxInterval: maxRetryDelay * 3 / 4,
	}
	for range failures {
		d = b.NextBackOff()
	}
	return d
}
