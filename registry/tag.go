package registry

import (
	"context"
	"errors"
	"fmt"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// TagOptions put a condition on Tag. If it does not hold, the error is
// ErrConflict. In a directory or in S3 the test and the move are one step; in a
// registry the test comes just before the move.
type TagOptions struct {
	// IfCurrent is the digest that the tag must name.
	IfCurrent digest.Digest
	// IfAbsent requires that the tag does not exist.
	IfAbsent bool
}

// TagResult describes the move of a tag.
type TagResult struct {
	Ref      Ref           `json:"ref"`
	Digest   digest.Digest `json:"digest"`
	Previous digest.Digest `json:"previous,omitempty"`
}

// Tag points tag at what another tag or a digest names, to promote it or to
// roll back. It refuses a template that is no longer whole.
func Tag(ctx context.Context, store Store, tagOrDigest, tag string, opts TagOptions) (*TagResult, error) {
	if err := checkMovable(tag); err != nil {
		return nil, err
	}
	if opts.IfAbsent && opts.IfCurrent != "" {
		return nil, errors.New("IfCurrent and IfAbsent exclude each other")
	}
	w := newWriter(store)
	g, err := w.dst.template(ctx, tagOrDigest)
	if err != nil {
		return nil, err
	}
	result := &TagResult{Ref: w.dst.ref.WithTag(tag), Digest: g.root().Digest}
	err = w.leased(ctx, func() error {
		if err := w.holdOnTo(ctx, g); err != nil {
			return err
		}
		err := w.lastLook(ctx, g)
		if lost, ok := errors.AsType[*lostError](err); ok { // for good: we have nothing to write it again from
			return fmt.Errorf("%s is not whole: %s: %w", w.dst.ref.at(tagOrDigest), lost.what, ErrNotFound)
		}
		if err != nil {
			return err
		}
		return w.guarded(ctx, tag, g, func(again bool) (err error) {
			if again {
				_, err = w.move(ctx, tag, g.root(), backend.Expect{Checked: true})
				return err
			}
			expect := backend.Expect{Checked: opts.IfAbsent || opts.IfCurrent != "", Digest: opts.IfCurrent}
			result.Previous, err = w.move(ctx, tag, g.root(), expect)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// holdOnTo reads the signatures of g in a registry, to put both back should a prune take them.
func (w *writer) holdOnTo(ctx context.Context, g *graph) error {
	if w.dst.oci() == nil {
		return nil
	}
	var attached []attachment
	for _, m := range g.manifests {
		t := classifyTag(signatureTag(m.Digest))
		if err := w.dst.readTagged(ctx, &t); err != nil {
			return err
		}
		if t.graph != nil {
			attached, w.needs[t.tag] = append(attached, attachment{t.tag, t.graph}), true
		}
	}
	w.mend = func() error {
		err := w.put(ctx, g, new(Result), nil)
		for i := 0; err == nil && i < len(attached); i++ {
			err = w.attach(ctx, attached[i])
		}
		if err == nil {
			_, err = w.tagBuilds(ctx, g.manifests)
		}
		return err
	}
	return nil
}

// template returns the graph of a template, or of an index of them.
func (r *repository) template(ctx context.Context, tagOrDigest string) (*graph, error) {
	m, err := r.manifest(ctx, tagOrDigest)
	if err != nil {
		return nil, err
	}
	if _, err := r.variants(ctx, m); err != nil {
		return nil, fmt.Errorf("reading %s: %w", r.ref.at(tagOrDigest), err)
	}
	return r.graphOf(ctx, m)
}
