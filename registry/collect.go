package registry

import (
	"context"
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
	// arrived has, for each blob of a dropped tag, how long ago it came with one at the least.
	arrived map[digest.Digest]time.Duration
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
	if store, ok := c.repo.backend.(backend.Sweepable); ok {
		err = c.sweep(ctx, store, leased)
	} else {
		err = c.deleteManifests(ctx)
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

// deleteManifests is all that can be done in a registry, by the protocol in notice.go.
func (c *collector) deleteManifests(ctx context.Context) error {
	notice := &notice{repo: c.repo}
	defer notice.release(ctx)
	gone, err := c.deleteBuilds(ctx, notice)
	if err != nil || c.dryRun {
		return err
	}
	live := reach(digestSet{}, c.all, func(t tagged) bool { return !t.isAttachment() && !gone[t.digest()] })
	for _, t := range c.all {
		if t.isAttachment() && !live[t.subject] {
			if err := c.deleteOrphan(ctx, notice, t); err != nil {
				return err
			}
		}
	}
	return nil
}

// deleteBuilds returns what it deleted. A manifest may take every tag of its own
// along, so each goes on a fresh look at the tags.
func (c *collector) deleteBuilds(ctx context.Context, notice *notice) (gone digestSet, err error) {
	builds, tags := c.droppedBuilds(), map[digest.Digest][]string{}
	for _, build := range builds {
		tags[build.digest()] = append(tags[build.digest()], build.tag)
	}
	var (
		needed   digestSet
		lookedAt time.Time
	)
	gone = digestSet{}
	for _, build := range builds {
		d := build.digest()
		if !c.dryRun && !gone[d] {
			if err := notice.hold(ctx); err != nil {
				return nil, err
			}
			if time.Since(lookedAt) > c.repo.noticeLead()/3 {
				named, err := c.repo.soundCatalog(ctx, tagged.isNamed)
				if err != nil {
					return nil, err
				}
				needed, lookedAt = reach(digestSet{}, named, tagged.isNamed), time.Now()
			}
			if needed[d] {
				c.result.Kept++
				continue
			}
			if err := c.repo.deleteManifest(ctx, build.graph.root(), tags[d]...); err != nil {
				return nil, err
			}
		}
		gone.add(d)
		c.result.Builds = append(c.result.Builds, build.tag)
	}
	return gone, nil
}

// deleteOrphan deletes signatures if their subject is gone. A template that is
// being pushed has a signature before it has a tag.
func (c *collector) deleteOrphan(ctx context.Context, notice *notice, t tagged) error {
	subjectExists := func() (bool, error) {
		m, err := c.repo.current(ctx, string(t.subject))
		return m.Digest != "", err
	}
	if exists, err := subjectExists(); exists || err != nil {
		return err
	}
	if err := notice.hold(ctx); err != nil {
		return err
	}
	if exists, err := subjectExists(); exists || err != nil {
		return err
	}
	if err := c.repo.deleteManifest(ctx, t.graph.root(), t.tag); err != nil {
		return err
	}
	for _, m := range slices.Backward(t.graph.manifests[:len(t.graph.manifests)-1]) {
		if err := c.repo.deleteManifest(ctx, m); err != nil {
			return err
		}
	}
	// A push that knew of no notice may have brought the subject back, and found it signed.
	if exists, err := subjectExists(); !exists || err != nil {
		return err
	}
	w := newWriter(c.repo)
	return w.leased(ctx, func() error { return w.attach(ctx, attachment{t.tag, t.graph}) })
}
