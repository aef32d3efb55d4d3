package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// maxMends is how often a writer puts back what prunes have taken from under it.
const maxMends = 4

// guard is a writer's side of the protocol in notice.go.
type guard struct {
	// needs has the digests and the tags that must be there when the tag moves.
	needs map[string]bool
	// mend writes them all again.
	mend   func() error
	broken bool
	// clearAt is when no prune was last seen.
	clearAt time.Time
}

// secure returns, in a registry, when all that w needs is there and no prune can
// delete it for a moment yet.
func (w *writer) secure(ctx context.Context) (err error) {
	if w.dst.oci() == nil {
		return nil
	}
	for range maxMends {
		if !w.broken && time.Since(w.clearAt) < w.dst.noticeLead()/3 {
			return nil
		}
		if err := w.dst.awaitPrunes(ctx); err != nil {
			return err
		}
		if w.clearAt = time.Now(); !w.broken {
			if intact, err := w.intact(ctx); intact || err != nil {
				return err
			}
		}
		clear(w.needs)
		err = w.mend()
		if w.broken = err != nil; w.broken && !isLost(err) {
			return err
		}
	}
	return err
}

func (w *writer) intact(ctx context.Context) (bool, error) {
	err := each(ctx, parallelLookups, slices.Collect(maps.Keys(w.needs)), func(ctx context.Context, _ int, name string) error {
		_, err := w.dst.originManifest(ctx, name)
		return err
	})
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// guarded calls write, which points tag at g, and does so again if a prune
// turns out to have come between.
func (w *writer) guarded(ctx context.Context, tag string, g *graph, write func(again bool) error) error {
	for try := range maxMends {
		if err := w.secure(ctx); err != nil {
			return err
		}
		if err := write(try > 0); err != nil || w.dst.oci() == nil {
			return err
		}
		var err error
		if w.broken, err = w.harmed(ctx, tag, g); !w.broken || err != nil {
			return w.unconfirmed(tag, err)
		}
	}
	return backend.Temporary(fmt.Errorf("prunes keep deleting what tag %s in %s names", tag, w.dst.ref.Repository()))
}

// harmed reports whether tag is gone, or names g while a part of that is.
func (w *writer) harmed(ctx context.Context, tag string, g *graph) (bool, error) {
	if err := w.dst.awaitPrunes(ctx); err != nil {
		return false, err
	}
	now, err := w.dst.current(ctx, tag)
	if err != nil || now.Digest == "" {
		return err == nil, err
	}
	if intact, err := w.intact(ctx); intact || err != nil {
		return false, err
	}
	members, err := w.dst.members(ctx, now)
	return slices.ContainsFunc(members, func(m backend.Manifest) bool { return g.digests[m.Digest] }), err
}
