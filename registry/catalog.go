package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// tagged is a tag and all that it leads to.
type tagged struct {
	tag    string
	graph  *graph // nil if the tag is damaged
	damage error

	pushed  time.Time     // of a build tag
	subject digest.Digest // of a signature's tag
}

func (t tagged) digest() digest.Digest { return t.graph.root().Digest }
func (t tagged) isBuild() bool         { return !t.pushed.IsZero() }
func (t tagged) isAttachment() bool    { return t.subject != "" }
func (t tagged) isNamed() bool         { return !t.isBuild() && !t.isAttachment() }

func classifyTag(tag string) tagged {
	t := tagged{tag: tag}
	if pushed, _, ok := parseBuildTag(tag); ok {
		t.pushed = pushed
	}
	if subject, ok := subjectOf(tag); ok {
		t.subject = subject
	}
	return t
}

// catalog reads the tags that want takes, or all if it is nil.
func (r *repository) catalog(ctx context.Context, want func(tagged) bool) ([]tagged, error) {
	for looks := 1; ; looks++ {
		found, err := r.readTags(ctx, want)
		if err != nil {
			return nil, err
		}
		// A tag that is listed and not there may have been deleted, or may be in
		// the middle of a write. To miss one would doom what it names.
		listed := len(found)
		present := slices.DeleteFunc(found, func(t tagged) bool { return t.graph == nil && t.damage == nil })
		if len(present) == listed || looks == 3 {
			return present, nil
		}
		if err := pace.Sleep(ctx, r.delay(1)); err != nil {
			return nil, err
		}
	}
}

// readTags reads a manifest that has many tags once, where the store's list has digests.
func (r *repository) readTags(ctx context.Context, want func(tagged) bool) (found []tagged, err error) {
	var tags []string
	var digests map[string]digest.Digest
	if table, ok := r.backend.(backend.TagTable); ok {
		digests, err = ask(ctx, r, "listing tags", table.AllTags)
		tags = slices.Sorted(maps.Keys(digests))
	} else {
		tags, err = r.tags(ctx)
	}
	if err != nil {
		return nil, err
	}
	var names []string
	positions := map[string][]int{}
	for _, tag := range tags {
		if t := classifyTag(tag); CheckTag(tag) == nil && (want == nil || want(t)) {
			name := cmp.Or(string(digests[tag]), tag)
			if positions[name] == nil {
				names = append(names, name)
			}
			positions[name], found = append(positions[name], len(found)), append(found, t)
		}
	}
	return found, each(ctx, parallelLookups, names, func(ctx context.Context, _ int, name string) error {
		read := tagged{tag: name}
		err := r.readTagged(ctx, &read)
		for _, i := range positions[name] {
			found[i].graph, found[i].damage = read.graph, read.damage
		}
		return err
	})
}

func (r *repository) readTagged(ctx context.Context, t *tagged) error {
	m, err := r.current(ctx, t.tag)
	if err == nil && m.Digest == "" {
		return nil
	}
	var g *graph
	if err == nil {
		g, err = r.graphOf(ctx, m)
	}
	switch {
	case err == nil:
		t.graph = g
	case errors.Is(err, ErrNotFound) || errors.Is(err, snapshotfmt.ErrCorrupt) || errors.Is(err, snapshotfmt.ErrLimit):
		t.damage = err
	default:
		return err
	}
	return nil
}

// soundCatalog is catalog for those who delete: nobody knows what a damaged tag
// needs.
func (r *repository) soundCatalog(ctx context.Context, want func(tagged) bool) ([]tagged, error) {
	all, err := r.catalog(ctx, want)
	for _, t := range all {
		if t.damage != nil {
			return nil, fmt.Errorf("tag %s is damaged: %w; push it with --replace, or run sbxbuild rm %s", t.tag, t.damage, r.ref.WithTag(t.tag))
		}
	}
	return all, err
}

// reach adds to set all that the tags which keep takes lead to.
func reach(set digestSet, all []tagged, keep func(tagged) bool) digestSet {
	for _, t := range all {
		if keep(t) {
			maps.Copy(set, t.graph.digests)
		}
	}
	return set
}
