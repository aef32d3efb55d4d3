package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/registry"
)

// syncPulls is how many templates are pulled at once: enough that one slow
// store does not use up the others' time.
const syncPulls = 4

// SyncResult is what became of one wanted template. Either Template or Err is set.
type SyncResult struct {
	Ref      string
	Template *Template
	Err      error
}

// Sync resolves each wanted tag again, pulls what is missing and warms it. If a
// store cannot be reached, the cached template serves, marked Stale. Until the
// next Sync, these templates are never evicted. There is a result for each, in
// order, and the error joins theirs.
func (h *Host) Sync(ctx context.Context, wanted *Wanted) ([]SyncResult, error) {
	if h.broken != nil {
		return nil, h.broken
	}
	if wanted.Deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, wanted.Deadline)
		defer cancel()
	}
	results, leases := make([]SyncResult, len(wanted.Templates)), make([]*cache.Lease, len(wanted.Templates))
	meter := h.newMeter("wanted templates")
	var group errgroup.Group
	group.SetLimit(syncPulls)
	for i, t := range wanted.Templates {
		group.Go(func() error {
			results[i], leases[i] = h.syncOne(ctx, t, meter.part())
			return nil
		})
	}
	_ = group.Wait() // the errors are in results
	meter.finish()

	var digests []digest.Digest
	var errs []error
	for i, lease := range leases {
		errs = append(errs, results[i].Err)
		if lease != nil {
			defer lease.Close()
			digests = append(digests, digest.Digest(lease.Digest))
		}
	}
	return results, errors.Join(append(errs, h.cache.Want(digests, h.log))...)
}

// syncOne returns the lease of what to keep, which after a failure is the
// version that the host had.
func (h *Host) syncOne(ctx context.Context, t WantedTemplate, progress func(done, total int64)) (SyncResult, *cache.Lease) {
	ref, _ := registry.ParseRef(t.Ref) // acquireLatest reports a bad one
	// The list keeps a template that is wanted by its digest; a record would outlast the list.
	options := cache.Options{Durable: true, Progress: progress, NoRecord: h.cache.Has(ref.Digest)}
	lease, stale, err := h.acquireLatest(ctx, t.Ref, options)
	if err != nil {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			err = fmt.Errorf("%s did not arrive before the deadline, and what did is kept: %w", t.Ref, registry.ErrTemporary)
		}
		lease, _ = h.cache.Acquire(ctx, ref, cache.Options{Offline: true})
		return SyncResult{Ref: t.Ref, Err: err}, lease
	}
	if t.Warm != WarmNone {
		prefetch.Hot(lease.Bundle, lease.HotFile)
	}
	if t.Warm == WarmAll {
		prefetch.All(ctx, lease.Bundle)
	}
	return SyncResult{Ref: t.Ref, Template: describeLease(t.Ref, lease, stale)}, lease
}
