package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/dirstore"
	"github.com/sbxkit/sbxkit/registry/internal/s3store"
)

// clockSlack covers S3's clock, which counts whole seconds.
const clockSlack = 2 * time.Second

// sweep deletes tags and then blobs, by the protocol in lease.go.
func (c *collector) sweep(ctx context.Context, store backend.Sweepable, leased digestSet) error {
	doomed, err := c.findGarbage(ctx, store, leased)
	if err != nil {
		return err
	}
	var tags []string
	for _, build := range c.droppedBuilds() {
		tags = append(tags, build.tag)
	}
	if !c.dryRun {
		err = c.repo.deleteTags(ctx, tags, func(step string, remove func() error) error { return c.repo.retry(ctx, step, remove) })
	}
	if err != nil {
		return err
	}
	if c.result.Builds = append(c.result.Builds, tags...); !c.dryRun {
		if doomed, err = c.deleteGarbage(ctx, store, doomed); err != nil {
			return err
		}
	}
	for _, blob := range doomed {
		c.result.Blobs, c.result.Freed = append(c.result.Blobs, blob.Digest), c.result.Freed+blob.Size
	}
	if bucket, ok := store.(*s3store.Store); ok && len(doomed) > 0 {
		c.result.Versioned = bucket.KeepsVersions(ctx)
	}
	return nil
}

// findGarbage returns the blobs to delete, and drops the signatures of those.
func (c *collector) findGarbage(ctx context.Context, store backend.Sweepable, leased digestSet) ([]backend.Blob, error) {
	blobs, err := ask(ctx, c.repo, "listing blobs", store.Blobs)
	if err != nil {
		return nil, err
	}
	live, err := c.repo.foreignRoots(ctx)
	if err != nil {
		return nil, err
	}
	maps.Copy(live, leased)
	reach(live, c.all, func(t tagged) bool { return !t.isAttachment() && c.stays(t) })
	c.noteArrivals()
	surviving := maps.Clone(live)
	for _, blob := range blobs {
		if !c.isRipe(blob) {
			surviving.add(blob.Digest)
		}
	}
	for _, t := range c.all {
		if t.isAttachment() && !surviving[t.subject] {
			c.dropped[t.tag] = t
		}
	}
	c.noteArrivals()
	reach(live, c.all, c.stays)
	return slices.DeleteFunc(blobs, func(blob backend.Blob) bool {
		spared := !live[blob.Digest] && !c.isRipe(blob)
		if spared {
			c.result.Spared += blob.Size
		}
		return live[blob.Digest] || spared
	}), nil
}

// isRipe reports whether a blob may go if nothing uses it. One that came with a
// dropped tag needs no grace, unless someone has written it again since.
func (c *collector) isRipe(blob backend.Blob) bool {
	ago, came := c.arrived[blob.Digest]
	return blob.Age >= c.grace || came && blob.Age+clockSlack >= ago
}

func (c *collector) noteArrivals() {
	c.arrived = map[digest.Digest]time.Duration{}
	for _, t := range c.dropped {
		ago := time.Since(t.pushed)
		if t.isAttachment() {
			ago = 0
		}
		for d := range t.graph.digests {
			if known, ok := c.arrived[d]; !ok || ago < known {
				c.arrived[d] = ago
			}
		}
	}
}

// deleteGarbage gives notice, takes a last look, and returns what it deleted.
func (c *collector) deleteGarbage(ctx context.Context, store backend.Sweepable, doomed []backend.Blob) ([]backend.Blob, error) {
	var announced []digest.Digest
	for _, blob := range doomed {
		announced = append(announced, blob.Digest)
	}
	for _, t := range c.dropped {
		if t.isAttachment() {
			announced = append(announced, t.subject)
		}
	}
	if len(announced) == 0 {
		return nil, c.repo.deleteExpiredLeases(ctx)
	}
	// Pushes may go ahead once the notice lapses, so no deletion may outlast it.
	stall := c.repo.opts.StallTimeout
	notice := c.repo.newLease(ctx, backend.PruneLease, 3*stall)
	defer notice.release(ctx)
	underNotice := func(step string, remove func() error) error {
		return c.repo.retry(ctx, step, func() error {
			if !notice.holdsFor(stall) {
				return backend.Temporary(errors.New("the prune's notice to pushes has lapsed"))
			}
			return remove()
		})
	}
	if err := notice.add(ctx, announced); err != nil {
		return nil, err
	}
	live, orphans, err := c.lastLook(ctx)
	if err != nil {
		return nil, err
	}
	var tags []string
	for _, t := range orphans {
		tags = append(tags, t.tag)
	}
	if err := c.repo.deleteTags(ctx, tags, underNotice); err != nil {
		return nil, err
	}
	doomed = slices.DeleteFunc(doomed, func(blob backend.Blob) bool { return live[blob.Digest] })
	err = each(ctx, parallelLookups, doomed, func(ctx context.Context, _ int, blob backend.Blob) error {
		return underNotice("deleting blob "+string(blob.Digest), func() error { return store.DeleteBlob(ctx, blob.Digest) })
	})
	if err != nil {
		return nil, err
	}
	return doomed, c.repo.deleteExpiredLeases(ctx)
}

// lastLook returns what is in use now, and the dropped signatures that still
// are not. A push writes its tag before it ends its lease, so leases come first.
func (c *collector) lastLook(ctx context.Context) (live digestSet, orphans []tagged, err error) {
	if live, _, err = c.repo.leased(ctx, backend.PushLease); err != nil {
		return nil, nil, err
	}
	all, err := c.repo.soundCatalog(ctx, nil)
	if err != nil {
		return nil, nil, err
	}
	reach(live, all, func(t tagged) bool { return !t.isAttachment() })
	isOrphan := func(t tagged) bool { return t.isAttachment() && !c.stays(t) && !live[t.subject] }
	reach(live, all, func(t tagged) bool { return !isOrphan(t) })
	return live, slices.DeleteFunc(all, func(t tagged) bool { return !isOrphan(t) }), nil
}

// foreignRoots returns what other tools keep in a layout without a tag.
func (r *repository) foreignRoots(ctx context.Context) (digestSet, error) {
	roots := digestSet{}
	layout, ok := r.backend.(*dirstore.Store)
	if !ok {
		return roots, nil
	}
	listed, err := layout.Listed()
	for _, desc := range listed {
		if err != nil || CheckTag(desc.Annotations[ocispec.AnnotationRefName]) == nil {
			continue
		}
		var m backend.Manifest
		if m, err = r.member(ctx, desc); err == nil {
			var g *graph
			g, err = r.graphOf(ctx, m)
			maps.Copy(roots, g.digests)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("reading the untagged manifests of %s: %w", r.ref.Repository(), err)
	}
	return roots, nil
}
