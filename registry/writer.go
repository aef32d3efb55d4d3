package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/ocistore"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// maxTagRaces is how often a writer may lose the race for a tag.
const maxTagRaces = 2 * maxVariants

// writer changes a repository under one lease, and believes no acknowledgement:
// it reads back all that it writes.
type writer struct {
	dst    *repository
	from   []*repository
	borrow bool
	// lender is the one of from in which blobs may stay.
	lender *repository
	lease  *lease
}

func newWriter(dst Store) *writer {
	w := &writer{dst: dst.repository().origin()}
	if registry, ok := w.dst.backend.(*ocistore.Store); ok {
		registry.WillWrite()
	}
	return w
}

func (w *writer) leased(ctx context.Context, work func() error) error {
	w.lease = w.dst.newLease(ctx, backend.PushLease, pushLeaseTTL)
	defer w.lease.release(ctx)
	return work()
}

// put stores the blobs of g that are missing, and then its manifests.
func (w *writer) put(ctx context.Context, g *graph, result *Result, progress func(done, total int64)) error {
	if err := w.lease.protect(ctx, g.digests.list()...); err != nil {
		return err
	}
	t := &transfer{dst: w.dst, from: w.from, borrow: w.borrow, lender: w.lender, result: result, progress: progress}
	if w.borrow {
		t.from = append(slices.Clone(w.from), w.dst) // for what it has borrowed before
	}
	if err := t.run(ctx, g.blobs); err != nil {
		return err
	}
	if err := w.checkBlobs(ctx, g); err != nil {
		return err
	}
	for _, m := range g.manifests {
		if err := w.dst.putManifest(ctx, m); err != nil {
			return err
		}
		if err := w.checkManifest(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

// lastLook confirms, just before a tag is written, that all of g is there and
// will stay.
func (w *writer) lastLook(ctx context.Context, g *graph) error {
	if !w.lease.holdsFor(0) { // as after the machine was suspended
		if err := w.lease.renew(ctx); err != nil {
			return err
		}
	}
	if err := w.lease.protect(ctx, g.digests.list()...); err != nil {
		return err
	}
	for _, m := range g.manifests {
		if err := w.checkManifest(ctx, m); err != nil {
			return err
		}
	}
	return w.checkBlobs(ctx, g)
}

func (w *writer) checkBlobs(ctx context.Context, g *graph) error {
	missing, err := w.dst.missing(ctx, g.blobs)
	if err != nil {
		return err
	}
	for _, desc := range missing {
		if w.dst.holder(ctx, desc.Digest) == w.dst {
			return w.lost("blob " + string(desc.Digest))
		}
	}
	return nil
}

func (w *writer) checkManifest(ctx context.Context, m backend.Manifest) error {
	_, err := w.dst.originManifest(ctx, string(m.Digest))
	if errors.Is(err, ErrNotFound) {
		return w.lost("manifest " + string(m.Digest))
	}
	return err
}

// lostError says that the store lacks something that it should have.
type lostError struct{ what, where string }

func (e *lostError) Error() string {
	return fmt.Sprintf("%s is missing from %s: the store dropped it, or it was deleted", e.what, e.where)
}

func (w *writer) lost(what string) error {
	return backend.Temporary(&lostError{what, w.dst.ref.Repository()})
}

// tagBuilds gives each manifest a build tag unless it has one, and returns the
// last one's.
func (w *writer) tagBuilds(ctx context.Context, manifests []backend.Manifest) (tag string, err error) {
	tags, err := w.dst.tags(ctx)
	if err != nil {
		return "", err
	}
	for _, m := range manifests {
		i := slices.IndexFunc(tags, func(tag string) bool {
			_, short, ok := parseBuildTag(tag)
			return ok && short == m.Digest.Encoded()[:shortDigest]
		})
		if tag = buildTag(time.Now(), m.Digest); i >= 0 {
			tag = tags[i]
		}
		if _, err := w.move(ctx, tag, m, backend.Expect{}); err != nil {
			return "", err
		}
	}
	return tag, nil
}

// move points tag at m, if expect holds, and returns what it named before.
func (w *writer) move(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) (digest.Digest, error) {
	previous, err := w.dst.current(ctx, tag)
	if err == nil || !expect.Checked && errors.Is(err, snapshotfmt.ErrCorrupt) { // this mends a damaged tag
		err = expect.Check(tag, previous.Digest, m.Digest)
	}
	if err != nil || previous.Digest == m.Digest {
		return previous.Digest, err
	}
	_, err = w.swap(ctx, tag, previous.Digest, m, expect, false)
	return previous.Digest, err
}

// swap writes a tag that was seen to name previous, and returns what it names
// afterwards.
func (w *writer) swap(ctx context.Context, tag string, previous digest.Digest, m backend.Manifest, expect backend.Expect, settle bool) (digest.Digest, error) {
	began := time.Now()
	if err := w.dst.setTag(ctx, tag, m, expect); err != nil {
		return "", err
	}
	if settle && w.dst.ref.isRegistry() {
		// A registry has no compare-and-swap. A rival that read the tag before
		// our write will have made its own by the end of this wait.
		if err := sleep(ctx, max(3*w.dst.opts.RetryDelay, min(3*time.Since(began), 5*time.Second))); err != nil {
			return "", err
		}
	}
	now, err := w.dst.current(ctx, tag)
	if err == nil && now.Digest == previous {
		err = w.lost("the new value of tag " + tag)
	}
	return now.Digest, err
}

// update points tag at what next makes of its value, and starts again if
// another writer comes between. With settle, it waits to be sure of that in a
// registry too.
func (w *writer) update(ctx context.Context, tag string, settle bool, next func(current backend.Manifest) (backend.Manifest, error)) (previous, now digest.Digest, err error) {
	for races := range maxTagRaces {
		current, err := w.dst.current(ctx, tag)
		if errors.Is(err, snapshotfmt.ErrCorrupt) {
			err = fmt.Errorf("%w; to start the tag afresh, run sbxbuild rm %s", err, w.dst.ref.WithTag(tag))
		}
		if err != nil {
			return "", "", err
		}
		m, err := next(current)
		if err != nil {
			return "", "", err
		}
		if now == "" {
			previous = current.Digest
		}
		if m.Digest == current.Digest {
			return previous, m.Digest, nil
		}
		now, err = w.swap(ctx, tag, current.Digest, m, backend.Expect{Checked: true, Digest: current.Digest}, settle)
		// Where the swap is atomic, a rival that has moved the tag since saw ours.
		if err == nil && (now == m.Digest || !settle || !w.dst.ref.isRegistry()) {
			return previous, m.Digest, nil
		}
		if err != nil && !errors.Is(err, ErrConflict) {
			return "", "", err
		}
		if err := sleep(ctx, w.dst.delay(min(races+1, 4))); err != nil {
			return "", "", err
		}
	}
	return "", "", backend.Temporary(fmt.Errorf("other writers keep moving tag %s in %s", tag, w.dst.ref.Repository()))
}
