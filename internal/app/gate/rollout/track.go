package rollout

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

const (
	// A version that failed is tried again, since it may be signed or pushed meanwhile.
	firstRetry, lastRetry = 5 * time.Second, 5 * time.Minute
	// checkInterval is how often a served version's files are looked at. That asks no store.
	checkInterval = time.Minute
	// fillWait is how long a new pool may take to fill before it serves all the same.
	fillWait = 30 * time.Second
)

// track is one template on this node. Its Pools' lock guards it, and only run changes pool and report.
type track struct {
	pools *Pools
	name  string
	stop  context.CancelFunc

	want      cluster.Assigned
	interrupt context.CancelFunc // ends the work on want.Version
	pool      *host.Pool
	report    cluster.Report
}

func (t *track) assign(want cluster.Assigned) {
	if want.Version != t.want.Version {
		t.interrupt()
	}
	if want.Warm != t.want.Warm {
		t.pools.changed.Raise()
	}
	if t.want = want; t.pool != nil {
		t.pool.Resize(want.Pool)
	}
}

func (t *track) run(ctx context.Context) {
	for ctx.Err() == nil {
		working, interrupt := context.WithCancel(ctx)
		t.pools.mu.Lock()
		want := t.want
		t.interrupt = interrupt
		t.pools.mu.Unlock()
		t.pursue(working, want)
		interrupt()
	}
	if t.pool != nil {
		t.pool.Close()
	}
}

// pursue works to serve one version, and then to go on serving it, until ctx ends.
func (t *track) pursue(ctx context.Context, want cluster.Assigned) {
	t.setFailure("", nil)
	retry := backoff.ExponentialBackOff{InitialInterval: firstRetry, RandomizationFactor: 0.2, Multiplier: 2, MaxInterval: lastRetry}
	for {
		pause := checkInterval
		if t.report.Version == want.Version {
			if err := t.pool.Refresh(ctx); err != nil && ctx.Err() == nil {
				t.pools.membership.Log.Warn(t.name, "error", err)
			}
		} else if err := t.serve(ctx, want.Version, want.Pool); err != nil {
			if t.pool == nil && want.Fallback != "" {
				_ = t.serve(ctx, want.Fallback, want.Pool) // the report shows that none serves
			}
			if pause = retry.NextBackOff(); ctx.Err() == nil {
				t.setFailure(want.Version, err)
			}
		}
		if pace.Sleep(ctx, pause) != nil {
			return
		}
	}
}

func (t *track) setFailure(version string, err error) {
	report := t.report
	if report.Failed, report.Reason = version, ""; err != nil {
		report.Reason = reasonFor(err, reasonDoesNotRestore)
	}
	if report == t.report { // another message alone, with some new id in it, is no news
		return
	}
	if report.Message = ""; err != nil {
		report.Message = message(err)
		t.pools.membership.Log.Warn(t.name, "error", err)
	}
	t.pools.mu.Lock()
	defer t.pools.mu.Unlock()
	t.report = report
	t.pools.tell()
}

// serve replaces the pool with one of a version, if that passes its trial.
func (t *track) serve(ctx context.Context, version string, size int) error {
	pool, err := t.pools.host.NewPool(version, host.PoolOptions{})
	if err != nil {
		return err
	}
	memory, err := trial(ctx, pool)
	if err != nil {
		pool.Close()
		return err
	}
	pool.Resize(size)
	filling, cancel := context.WithTimeout(ctx, fillWait)
	defer cancel()
	_ = pool.Wait(filling) // claims that find none waiting restore their own

	t.pools.mu.Lock()
	old := t.pool
	t.pool, t.report = pool, cluster.Report{Version: version, Memory: memory}
	pool.Resize(t.want.Pool)
	t.pools.tell()
	t.pools.mu.Unlock()
	t.pools.membership.Log.Info(fmt.Sprintf("%s: serving %s", t.name, version))
	if old != nil {
		old.Close()
	}
	return nil
}

// trial takes one sandbox all the way to ready, as a claim would, and returns its guest's memory.
func trial(ctx context.Context, pool *host.Pool) (int64, error) {
	if err := pool.Refresh(ctx); err != nil {
		return 0, err
	}
	box, err := pool.Claim(ctx, host.StartOptions{Ephemeral: true})
	if err != nil {
		return 0, err
	}
	config, err := box.Config(ctx)
	if err = errors.Join(err, box.Stop(context.WithoutCancel(ctx))); err != nil {
		return 0, err
	}
	return config.Machine.Memory, nil
}
