package registry

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// collector deletes builds and what only they used. Tags go before what they
// name, so that each names something whole wherever it stops.
type collector struct {
	repo   *repository
	grace  time.Duration
	dryRun bool
	// doomedIndex goes even if its members stay.
	doomedIndex digest.Digest

	all     []tagged
	dropped map[string]tagged // by tag
	result  *PruneResult
}

// run deletes the builds that nothing needs, but for those that retain returns.
func (c *collector) run(ctx context.Context, retain func(all []tagged) digestSet) (*PruneResult, error) {
	leased, _, err := c.repo.leased(ctx, backend.PushLease)
	if err != nil {
		return nil, err
	}
	if c.all, err = c.repo.soundCatalog(ctx, nil); err != nil {
		return nil, err
	}
	kept := reach(retain(c.all), c.all, tagged.isNamed)
	maps.Copy(kept, leased)
	c.choose(kept)
	switch store := c.repo.backend.(type) {
	case backend.Sweepable:
		err = c.sweep(ctx, store, leased)
	case backend.ManifestDeleter:
		err = c.deleteManifests(ctx, store)
	}
	if err != nil {
		return nil, err
	}
	slices.Sort(c.result.Builds)
	slices.Sort(c.result.Blobs)
	return c.result, nil
}

// choose picks the build tags to drop. That of an index costs nothing, and stays
// for as long as all its members do.
func (c *collector) choose(kept digestSet) {
	c.dropped, c.result = map[string]tagged{}, newPruneResult()
	for _, t := range c.all {
		if !t.isBuild() {
			continue
		}
		if t.digest() == c.doomedIndex && !kept[t.digest()] ||
			slices.ContainsFunc(t.graph.members(), func(m backend.Manifest) bool { return !kept[m.Digest] }) {
			c.dropped[t.tag] = t
		} else {
			c.result.Kept++
		}
	}
}

func (c *collector) stays(t tagged) bool {
	_, dropped := c.dropped[t.tag]
	return !dropped
}

// droppedBuilds has each index before its members.
func (c *collector) droppedBuilds() []tagged {
	builds := slices.DeleteFunc(slices.Clone(c.all), func(t tagged) bool { return !t.isBuild() || c.stays(t) })
	slices.SortStableFunc(builds, func(a, b tagged) int { return len(b.graph.manifests) - len(a.graph.manifests) })
	return builds
}

// deleteManifests is all that can be done in a registry. There a manifest takes
// every tag of its own along, so each gets a last look at the tags.
func (c *collector) deleteManifests(ctx context.Context, store backend.ManifestDeleter) error {
	gone := digestSet{}
	for _, build := range c.droppedBuilds() {
		if !c.dryRun {
			named, err := c.repo.soundCatalog(ctx, tagged.isNamed)
			if err != nil {
				return err
			}
			if reach(digestSet{}, named, tagged.isNamed)[build.digest()] {
				c.result.Kept++
				continue
			}
			if err := c.deleteManifest(ctx, store, build.digest()); err != nil {
				return err
			}
		}
		gone.add(build.digest())
		c.result.Builds = append(c.result.Builds, build.tag)
	}
	live := reach(digestSet{}, c.all, func(t tagged) bool { return !t.isAttachment() && !gone[t.digest()] })
	for _, t := range c.all {
		if c.dryRun || !t.isAttachment() || live[t.subject] {
			continue
		}
		// A template that is being pushed has a signature before it has a tag.
		_, err := c.repo.originManifest(ctx, string(t.subject))
		if errors.Is(err, ErrNotFound) {
			err = c.deleteAttachment(ctx, store, t)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *collector) deleteAttachment(ctx context.Context, store backend.ManifestDeleter, t tagged) error {
	for _, m := range slices.Backward(t.graph.manifests) {
		if err := c.deleteManifest(ctx, store, m.Digest); err != nil {
			return err
		}
	}
	return nil
}

func (c *collector) deleteManifest(ctx context.Context, store backend.ManifestDeleter, d digest.Digest) error {
	return c.repo.retry(ctx, "deleting manifest "+string(d), func() error { return store.DeleteManifest(ctx, d) })
}
