package registry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

const (
	parallelTransfers = 8
	parallelLookups   = 16
)

// each calls do for every item, limit at a time, and stops at the first error.
func each[T any](ctx context.Context, limit int, items []T, do func(ctx context.Context, i int, item T) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(limit)
	for i, item := range items {
		group.Go(func() error {
			if err := context.Cause(groupCtx); err != nil {
				return err
			}
			return do(groupCtx, i, item)
		})
	}
	return group.Wait()
}

// missing returns the blobs that r lacks.
func (r *repository) missing(ctx context.Context, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	lacked := slices.Clone(blobs)
	err := each(ctx, parallelLookups, blobs, func(ctx context.Context, i int, desc ocispec.Descriptor) error {
		has, err := r.has(ctx, desc)
		if has {
			lacked[i].Digest = ""
		}
		return err
	})
	return slices.DeleteFunc(lacked, func(desc ocispec.Descriptor) bool { return desc.Digest == "" }), err
}

// transfer brings blobs to a repository by the cheapest way that there is.
type transfer struct {
	dst      *repository
	from     []*repository
	borrow   bool
	lender   *repository
	progress func(done, total int64)

	mu          sync.Mutex
	done, total int64
	result      *Result
}

func (t *transfer) run(ctx context.Context, blobs []ocispec.Descriptor) error {
	missing, err := t.dst.missing(ctx, blobs)
	if err != nil {
		return err
	}
	for _, desc := range missing {
		t.total += desc.Size
	}
	// The largest go first, so that none is left to run alone at the end.
	slices.SortStableFunc(missing, func(a, b ocispec.Descriptor) int { return int(b.Size - a.Size) })
	return each(ctx, parallelTransfers, missing, func(ctx context.Context, _ int, desc ocispec.Descriptor) error {
		return t.bring(ctx, desc)
	})
}

func (t *transfer) bring(ctx context.Context, desc ocispec.Descriptor) error {
	if data, ok := embedded(desc); ok {
		return t.upload(ctx, desc, func() (io.ReadCloser, error) { return bytesReader(data), nil })
	}
	for _, source := range t.from {
		if holder := source.holder(ctx, desc.Digest); t.dst.backend.LinkBlob(ctx, desc, holder.backend) {
			t.account(desc.Size, func(r *Result) { r.Linked += desc.Size })
			return nil
		}
	}
	absence := fmt.Errorf("blob %s: %w in %s; if it was inherited from a build that has been pruned since, build again",
		desc.Digest, ErrNotFound, t.places())
	for _, source := range t.from {
		err := t.bringFrom(ctx, source, desc)
		cause, fromSource := errors.AsType[*sourceError](err)
		if !fromSource || !errors.Is(err, ErrNotFound) {
			return err
		}
		if source.holder(ctx, desc.Digest) != source { // it has said where it borrowed the blob
			absence = cause.err
		}
	}
	return absence
}

func (t *transfer) places() string {
	names := []string{t.dst.ref.Repository()}
	for _, source := range t.from {
		if name := source.ref.Repository(); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return strings.Join(names, " or ")
}

func (t *transfer) bringFrom(ctx context.Context, source *repository, desc ocispec.Descriptor) error {
	holder := source.holder(ctx, desc.Digest)
	if lends := source == t.lender || holder != source; t.borrow && lends && !holder.ref.IsLocal() {
		if _, err := holder.StatBlob(ctx, desc.Digest); err != nil {
			return &sourceError{source.explainLender(holder, err)}
		}
		t.account(desc.Size, func(r *Result) { r.Borrowed += desc.Size })
		return t.dst.local().Borrow(desc.Digest, holder.ref.Repository())
	}
	return source.rereading(func(source *repository) error {
		return t.upload(ctx, desc, func() (io.ReadCloser, error) { return source.ReadBlob(ctx, desc.Digest, 0, -1) })
	})
}

func (t *transfer) upload(ctx context.Context, desc ocispec.Descriptor, open backend.Opener) error {
	meter := &meter{transfer: t}
	err := t.dst.PutBlob(ctx, desc, func() (io.ReadCloser, error) {
		meter.rewind()
		body, err := open()
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{io.TeeReader(body, meter), body}, nil
	})
	if err != nil {
		meter.rewind()
		return err
	}
	t.account(0, func(r *Result) { r.Uploaded, r.UploadedBlobs = r.Uploaded+desc.Size, r.UploadedBlobs+1 })
	return nil
}

// account notes n more bytes of progress, and a change to the result.
func (t *transfer) account(n int64, change func(*Result)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.done += n
	if change != nil {
		change(t.result)
	}
	if t.progress != nil {
		t.progress(t.done, t.total)
	}
}

// meter counts one blob's bytes towards the progress of a transfer.
type meter struct {
	transfer *transfer
	counted  int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.counted += int64(len(p))
	m.transfer.account(int64(len(p)), nil)
	return len(p), nil
}

func (m *meter) rewind() {
	m.transfer.account(-m.counted, nil)
	m.counted = 0
}
