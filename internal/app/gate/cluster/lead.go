package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

// Lease names the process that leads. Each write of it is a renewal.
type Lease struct{ Holder string }

const (
	leaseName = "sbxkit-controller"
	// LeaseDuration is how long others must see a lease unchanged before they take it.
	// Each goes by its own clock. Its holder gives up after leaseDeadline.
	LeaseDuration = 15 * time.Second
	leaseDeadline = 10 * time.Second
	leaseInterval = 2 * time.Second
)

// Lead calls do whenever this process is the one leader, until ctx ends. do runs
// until its context ends, which is before another process can lead.
func (c *Cluster) Lead(ctx context.Context, do func(context.Context)) {
	hostname, _ := os.Hostname() // it is only for people to read
	me := Lease{hostname + "_" + rand.Text()}
	var seen uint64
	for since := time.Now(); ctx.Err() == nil; _ = pace.Sleep(ctx, leaseInterval) {
		lease, err := c.Leases.Read(ctx, leaseName)
		if err != nil && !errors.Is(err, errkind.ErrNotFound) {
			continue
		}
		if lease.Revision != seen {
			seen, since = lease.Revision, time.Now()
		}
		if lease.Value == (Lease{}) || lease.Value == me || time.Since(since) > LeaseDuration {
			c.hold(ctx, Entry[Lease]{leaseName, lease.Revision, me}, do)
		}
	}
}

// hold tries to take a lease, and runs do for as long as it can renew it.
func (c *Cluster) hold(ctx context.Context, lease Entry[Lease], do func(context.Context)) {
	leading, stop := context.WithCancel(ctx)
	defer stop()
	deadline := time.AfterFunc(leaseDeadline, stop)
	defer deadline.Stop()
	lease, err := c.Leases.Swap(leading, lease)
	if err != nil {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		do(leading)
	}()
	for pace.Sleep(leading, leaseInterval) == nil {
		asked := time.Now()
		if renewed, err := c.Leases.Swap(leading, lease); err == nil {
			lease = renewed
			deadline.Reset(leaseDeadline - time.Since(asked))
		} else if errors.Is(err, errkind.ErrConflict) {
			stop()
		}
	}
	<-done
	releasing, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseInterval)
	defer cancel()
	lease.Value = Lease{}
	_, _ = c.Leases.Swap(releasing, lease) // or else it runs out
}
