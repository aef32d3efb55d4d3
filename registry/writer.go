package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	// maxTagRaces is how often a writer may lose the race for a tag.
	maxTagRaces = 2 * maxVariants
	// maxLostWrites is how often a tag may read as before our write. A rival may
	// have moved it back, but if that goes on, the store is dropping writes.
	maxLostWrites = 6
)

// writer changes a repository under one lease, and believes no acknowledgement:
// it reads back all that it writes.
type writer struct {
	dst    *repository
	from   []*repository
	borrow bool
	// lender is the one of from in which blobs may stay.
	lender *repository
	lease  *lease
	guard

	// buildTags has the build tag that each manifest was found to have, or was given.
	buildTags map[digest.Digest]string
	warned    bool
}

func newWriter(dst Store) *writer {
	w := &writer{dst: dst.repository().origin(), guard: guard{needs: map[string]bool{}}, buildTags: map[digest.Digest]string{}}
	if w.dst.oci() != nil {
		w.dst.oci().WillWrite()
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
		if err := w.noteNew(ctx, m); err != nil {
			return err
		}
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
	w.needs[string(m.Digest)] = true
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

func isLost(err error) bool {
	_, ok := errors.AsType[*lostError](err)
	return ok
}

// noteNew spares tagBuilds its list, in a registry that does not have m yet.
func (w *writer) noteNew(ctx context.Context, m backend.Manifest) error {
	if w.dst.oci() == nil || w.buildTags[m.Digest] != "" {
		return nil
	}
	w.dst.oci().Remember(string(m.Digest), m)
	stored, err := w.dst.current(ctx, string(m.Digest))
	if err == nil && stored.Digest == "" {
		w.buildTags[m.Digest] = ""
	}
	return unlessRefused(err)
}

// tagBuilds gives each manifest a build tag unless it has one, and returns the
// last one's. With no right to list tags, a build that is pushed again gets another.
func (w *writer) tagBuilds(ctx context.Context, manifests []backend.Manifest) (tag string, err error) {
	list := sync.OnceValues(func() ([]string, error) { return w.dst.tags(ctx) })
	for _, m := range manifests {
		var known bool
		if tag, known = w.buildTags[m.Digest]; !known {
			tags, err := list()
			if unlessRefused(err) != nil {
				return "", err
			}
			tag = findBuildTag(tags, m.Digest)
		}
		tag = cmp.Or(tag, buildTag(time.Now(), m.Digest))
		w.buildTags[m.Digest], w.needs[tag] = tag, true
		if _, err := w.move(ctx, tag, m, backend.Expect{}); err != nil {
			return "", err
		}
	}
	return tag, nil
}

// move points tag at m, if expect holds, and returns what it named before.
func (w *writer) move(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) (digest.Digest, error) {
	for writes := 1; ; writes++ {
		previous, err := w.dst.current(ctx, tag)
		if err == nil || !expect.Checked && errors.Is(err, snapshotfmt.ErrCorrupt) { // this mends a damaged tag
			err = expect.Check(tag, previous.Digest, m.Digest)
		}
		if err != nil || previous.Digest == m.Digest {
			return previous.Digest, err
		}
		if err = w.swap(ctx, tag, previous.Digest, m, expect); !isLost(err) || writes == maxLostWrites {
			return previous.Digest, err
		}
		if err := pace.Sleep(ctx, w.dst.delay(1)); err != nil {
			return "", err
		}
	}
}

// swap writes a tag that was seen to name previous.
func (w *writer) swap(ctx context.Context, tag string, previous digest.Digest, m backend.Manifest, expect backend.Expect) error {
	if err := w.dst.setTag(ctx, tag, m, expect); err != nil {
		return err
	}
	if expect.Checked && !w.warned && w.dst.oci() == nil && !w.dst.swapsAtomically() {
		w.warned = true
		w.dst.log.Warn(fmt.Sprintf("the server of %s has no conditional writes, so a tag is only checked just before it is written", w.dst.ref.Repository()))
	}
	now, err := w.dst.current(ctx, tag)
	if err == nil && now.Digest == previous {
		return w.lost("the new value of tag " + tag)
	}
	return w.unconfirmed(tag, err)
}

// unconfirmed drops the error of a store that has gone silent after it took the
// tag: a failure would say that the tag is as it was.
func (w *writer) unconfirmed(tag string, err error) error {
	if !classifyTag(tag).isNamed() || !errors.Is(err, ErrTemporary) && !errors.Is(err, ErrDenied) {
		return err
	}
	w.dst.log.Warn(fmt.Sprintf("tag %s was written, but could not be checked: %v", tag, err))
	return nil
}

// update points tag at what next makes of its value, and starts again if
// another writer comes between. Without a compare-and-swap it takes a wait to be
// sure of that, which it makes if stands is not nil. That says whether a value
// that another wrote after ours may stay.
func (w *writer) update(ctx context.Context, tag string, stands func(later backend.Manifest) bool,
	next func(current backend.Manifest) (backend.Manifest, error),
) (previous, now digest.Digest, err error) {
	written, lostWrites := false, 0
	for races := range maxTagRaces {
		current, err := w.dst.current(ctx, tag)
		if errors.Is(err, snapshotfmt.ErrCorrupt) {
			err = fmt.Errorf("%w; to start the tag afresh, run sbxbuild rm %s", err, w.dst.ref.WithTag(tag))
		}
		if err != nil {
			return "", "", err
		}
		if !written {
			previous = current.Digest
		}
		m, err := next(current)
		if err == nil && m.Digest == current.Digest {
			return previous, m.Digest, nil
		}
		if began := time.Now(); err == nil {
			err = w.swap(ctx, tag, current.Digest, m, backend.Expect{Checked: true, Digest: current.Digest})
			if written = written || err == nil; err == nil && stands != nil && !w.dst.swapsAtomically() {
				err = w.settle(ctx, tag, m, time.Since(began), stands)
			}
		}
		if isLost(err) {
			lostWrites++
		}
		switch {
		case err == nil:
			return previous, m.Digest, nil
		case isLost(err) && lostWrites < maxLostWrites:
		case !errors.Is(err, ErrConflict):
			return "", "", err
		}
		if err := pace.Sleep(ctx, w.dst.delay(min(races+1, 4))); err != nil {
			return "", "", err
		}
	}
	return "", "", backend.Temporary(fmt.Errorf("other writers keep moving tag %s in %s", tag, w.dst.ref.Repository()))
}

// settle gives ErrConflict if a rival has undone our write of m. One that read
// the tag before that write will have made its own by the end of the wait.
func (w *writer) settle(ctx context.Context, tag string, m backend.Manifest, took time.Duration, stands func(backend.Manifest) bool) error {
	if err := pace.Sleep(ctx, max(3*w.dst.opts.RetryDelay, min(3*took, 5*time.Second))); err != nil {
		return err
	}
	now, err := w.dst.current(ctx, tag)
	if err == nil && now.Digest != m.Digest && !stands(now) {
		return ErrConflict
	}
	return w.unconfirmed(tag, err)
}
