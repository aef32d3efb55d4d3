package secret

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/logging"
)

const maxRetryDelay = 30 * time.Second

// Sink is where a sandbox reads its secrets. Put replaces a value atomically.
type Sink interface {
	Put(ctx context.Context, id string, value []byte) error
	Remove(ctx context.Context, id string) error
}

// Keep looks after a secret whose first value has just been put in sink, until
// ctx ends. It renews the value half-way through each TTL, removes one that has
// expired, and goes on trying to get another. It returns at once without a TTL.
func Keep(ctx context.Context, spec Spec, sink Sink, log *slog.Logger) {
	if spec.TTL > 0 {
		if log == nil {
			log = logging.Discard
		}
		k := keeper{spec: spec, sink: sink, log: log, retry: min(spec.TTL/10, maxRetryDelay)}
		k.run(ctx, spec.Fetch)
	}
}

type keeper struct {
	spec  Spec
	sink  Sink
	log   *slog.Logger
	retry time.Duration
}

type fetched struct {
	value []byte
	err   error
	asked time.Time // a value's life may have begun as early as this
}

func (k keeper) run(ctx context.Context, fetch func(context.Context) ([]byte, error)) {
	expire := time.After(k.spec.TTL)
	var renew <-chan time.Time
	if k.spec.Command != "" || k.spec.File != "" {
		renew = time.After(k.spec.TTL / 2)
	}
	// Fetching runs aside, so that a command that hangs cannot delay a removal.
	var results chan fetched
	for expire != nil || renew != nil {
		select {
		case <-ctx.Done():
			if results != nil && k.spec.Command != "" {
				<-results // leave no process behind
			}
			return
		case <-renew:
			results = make(chan fetched, 1)
			go func(results chan<- fetched, asked time.Time) {
				value, err := fetch(ctx)
				results <- fetched{value, err, asked}
			}(results, time.Now())
		case result := <-results:
			results, renew = nil, time.After(k.retry)
			if left := k.spec.TTL - time.Since(result.asked); k.put(ctx, result, left) {
				expire, renew = time.After(left), time.After(left/2)
			}
		case <-expire:
			expire = nil
			if err := k.sink.Remove(ctx, k.spec.ID); err != nil {
				k.log.Warn("removing expired secret "+k.spec.ID, "error", err)
				expire = time.After(k.retry)
			} else {
				k.log.Info("secret " + k.spec.ID + " expired and was removed")
			}
		}
	}
}

func (k keeper) put(ctx context.Context, result fetched, left time.Duration) bool {
	switch {
	case ctx.Err() != nil:
		return false
	case result.err != nil:
		k.log.Warn(fmt.Sprintf("renewing %v", result.err))
		return false
	case left <= 0:
		k.log.Info("renewing secret " + k.spec.ID + ": its command took longer than its ttl")
		return false
	}
	err := k.sink.Put(ctx, k.spec.ID, result.value)
	if err != nil {
		k.log.Warn("renewing secret "+k.spec.ID, "error", err)
	}
	return err == nil
}
