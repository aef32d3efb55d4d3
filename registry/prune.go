package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// DefaultGrace is the usual PruneOptions.Grace.
const DefaultGrace = time.Hour

// localBuilds is how many builds the local store keeps of each name, beside
// those with tags. A build that is under way may have one of them as its base.
const localBuilds = 3

// PruneOptions say which builds stay. Those that have a tag of their own, are
// variants under one, or are being pushed always do.
type PruneOptions struct {
	// KeepLast keeps so many of the newest builds of each variant.
	KeepLast int
	// KeepWithin keeps the builds that were pushed in this time.
	KeepWithin time.Duration
	// Grace spares blobs that no build has listed yet, until they are this old:
	// their writer may be at work. Zero is DefaultGrace, and a negative value none.
	Grace time.Duration
	// DryRun reports what would be deleted, and writes nothing.
	DryRun bool
}

// PruneResult is what was deleted.
type PruneResult struct {
	// Builds are the build tags, oldest first.
	Builds []string `json:"builds"`
	// Kept is the number of builds that stay.
	Kept int `json:"kept"`
	// Blobs counts manifests too. A registry deletes its blobs itself, so there
	// it is empty.
	Blobs []digest.Digest `json:"blobs"`
	Freed int64           `json:"freed"`
	// Spared is the size of the unused blobs that are in their grace period.
	Spared int64 `json:"spared"`
	// Versioned says that the bucket keeps what is deleted, so Freed is still
	// stored and billed until a lifecycle rule expires it.
	Versioned bool `json:"versioned,omitempty"`
}

// Prune deletes old builds, and then the blobs that nothing uses. It is safe
// beside pushes and other prunes, and may be killed at any point.
func Prune(ctx context.Context, store Store, opts PruneOptions) (*PruneResult, error) {
	if opts.KeepLast < 0 || opts.KeepWithin < 0 {
		return nil, errors.New("the number and the age of the builds to keep cannot be negative")
	}
	c := &collector{repo: store.repository().origin(), grace: cmp.Or(opts.Grace, DefaultGrace), dryRun: opts.DryRun}
	return c.run(ctx, opts.retained)
}

// retained returns the builds that the options keep.
func (o PruneOptions) retained(all []tagged) digestSet {
	kept, seen, count := digestSet{}, digestSet{}, map[string]int{}
	builds := slices.DeleteFunc(slices.Clone(all), func(t tagged) bool { return !t.isBuild() })
	for _, build := range slices.Backward(builds) { // build tags sort by time
		if len(build.graph.manifests) > 1 || !seen.add(build.digest()) {
			continue
		}
		label := labelOf(build.graph.root())
		if count[label]++; count[label] <= o.KeepLast || o.KeepWithin > 0 && time.Since(build.pushed) < o.KeepWithin {
			kept.add(build.digest())
		}
	}
	// An index that was a tag's value lately keeps its older members too, so that
	// the tag can be rolled back to it.
	return reach(kept, builds, func(t tagged) bool { return o.KeepWithin > 0 && time.Since(t.pushed) < o.KeepWithin })
}

// trimLocal keeps the local store from growing as a template is rebuilt.
func (r *repository) trimLocal(ctx context.Context) {
	if !r.ref.IsLocal() {
		return
	}
	if _, err := Prune(ctx, r, PruneOptions{KeepLast: localBuilds}); err != nil {
		r.log.Warn("removing old builds of "+r.ref.Name(), "error", err)
	}
}

// Remove deletes a tag. Its build stays until it is pruned, except in the local
// store. Given a build's tag or a digest, Remove deletes that build and the
// blobs that only it used, or gives ErrConflict if another tag needs it.
func Remove(ctx context.Context, store Store, tagOrDigest string) (*PruneResult, error) {
	r := store.repository().origin()
	target, isDigest := backend.AsDigest(tagOrDigest)
	if isDigest {
		return r.removeBuild(ctx, target)
	}
	if err := CheckTag(tagOrDigest); err != nil {
		return nil, err
	}
	t := classifyTag(tagOrDigest)
	switch err := r.readTagged(ctx, &t); {
	case err != nil:
		return nil, err
	case t.graph == nil && t.damage == nil:
		return nil, fmt.Errorf("%s: %w", r.ref.WithTag(t.tag), ErrNotFound)
	case t.isBuild() && t.damage == nil:
		return r.removeBuild(ctx, t.digest())
	}
	if err := r.deleteTag(ctx, t.tag); err != nil {
		return nil, err
	}
	if !r.ref.IsLocal() || t.damage != nil {
		return newPruneResult(), nil //nolint:nilerr // a damaged tag names nothing to collect
	}
	result, err := (&collector{repo: r, grace: DefaultGrace}).run(ctx, func(all []tagged) digestSet {
		if !slices.ContainsFunc(all, tagged.isNamed) {
			return digestSet{} // the name's last tag takes its history along
		}
		return buildsExcept(all, t.graph.digests)
	})
	if err != nil {
		return r.leftForPrune(newPruneResult(), err), nil
	}
	return result, nil
}

// leftForPrune is for a failure after the tag has gone, which is no failure of Remove.
func (r *repository) leftForPrune(result *PruneResult, err error) *PruneResult {
	r.log.Warn(fmt.Sprintf("%v; the tag is gone, and sbxbuild prune will free the rest", err))
	return result
}

func (r *repository) removeBuild(ctx context.Context, d digest.Digest) (*PruneResult, error) {
	all, err := r.soundCatalog(ctx, nil)
	if err != nil {
		return nil, err
	}
	for _, t := range all {
		if t.isNamed() && t.graph.digests[d] {
			return nil, fmt.Errorf("%w: tag %s needs %s: remove or move that tag first", ErrConflict, t.tag, r.ref.WithDigest(d))
		}
	}
	i := slices.IndexFunc(all, func(t tagged) bool { return t.isBuild() && t.digest() == d })
	if i < 0 {
		return nil, fmt.Errorf("build %s: %w", r.ref.WithDigest(d), ErrNotFound)
	}
	c := &collector{repo: r, grace: math.MaxInt64, doomedIndex: d}
	result, err := c.run(ctx, func(all []tagged) digestSet { return buildsExcept(all, digestSet{d: true}) })
	if err != nil && c.result != nil && slices.Contains(c.result.Builds, all[i].tag) {
		return r.leftForPrune(c.result, err), nil
	}
	if err == nil && len(result.Builds) == 0 {
		return nil, fmt.Errorf("%w: %s is being pushed or tagged", ErrConflict, r.ref.WithDigest(d))
	}
	return result, err
}

func buildsExcept(all []tagged, except digestSet) digestSet {
	kept := digestSet{}
	for _, t := range all {
		if t.isBuild() {
			kept.add(t.digest())
		}
	}
	maps.DeleteFunc(kept, func(d digest.Digest, _ bool) bool { return except[d] })
	return kept
}

func newPruneResult() *PruneResult { return &PruneResult{Builds: []string{}, Blobs: []digest.Digest{}} }
