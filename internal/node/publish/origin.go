package publish

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// origin is a sandbox's template: its files, what the host keeps beside them, and
// its store for as long as that answers.
type origin struct {
	Template
	files *snapshotfmt.Bundle
	held  *cache.Held // or nil
	dirs  []string    // that may have its manifest, index and hashes
	log   *slog.Logger

	store registry.Store
	down  error // why the store is not asked any more
}

func (p *Publisher) openOrigin(ctx context.Context, t Template) *origin {
	o := &origin{Template: t, files: &t.Bundle, held: p.cache.Hold(t.Digest), log: p.log}
	if o.held != nil {
		if o.dirs = append(o.dirs, o.held.Dir); o.held.Bundle != nil && o.lazy() {
			o.files = o.held.Bundle
		}
	}
	if t.Dir != "" {
		o.dirs = append(o.dirs, t.Dir)
	}
	// The files can stand in for the store, so it gets little patience.
	opts := p.config.Registry(p.dirs, logging.Discard)
	if !o.lazy() {
		opts.Attempts, opts.StallTimeout = 3, 5*time.Second
	}
	o.store, o.down = registry.Open(ctx, t.Ref, opts)
	return o
}

func (o *origin) close() {
	if o.held != nil {
		o.held.Close()
	}
}

// lazy reports whether the files are served on demand.
func (o *origin) lazy() bool {
	f, err := os.Open(o.files.Memory)
	if err != nil {
		return false
	}
	defer f.Close()
	return sparse.OnFUSE(f)
}

// readable refuses to fall back on files that have not all arrived: a page that
// their server cannot get would stop every sandbox on it.
func (o *origin) readable(cause error) error {
	if o.lazy() {
		return fmt.Errorf("its template was started lazily and is not all on this host, and %s does not give the rest: %w", o.Ref.Repository(), cause)
	}
	return nil
}

func (o *origin) giveUp(err error) {
	if o.down == nil {
		o.down = err
		o.log.Warn(fmt.Sprintf("going on without %s, from this host's copy of the template", o.Ref.Repository()), "error", err)
	}
}

// kept returns the first copy of a file that has the given digest, or nil.
func (o *origin) kept(name string, d digest.Digest) []byte {
	for _, dir := range o.dirs {
		if data, err := os.ReadFile(filepath.Join(dir, name)); err == nil && digest.FromBytes(data) == d {
			return data
		}
	}
	return nil
}

// source reads the index from the host if it is there.
type source struct {
	store registry.Store // nil if it is down
	index []byte
	of    digest.Digest
}

func (s *source) ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	switch {
	case d == s.of && s.index != nil:
		return io.NopCloser(bytes.NewReader(s.index)), nil
	case s.store == nil:
		return nil, fmt.Errorf("blob %s: %w", d, registry.ErrNotFound)
	}
	return s.store.ReadBlob(ctx, d, offset, length)
}

// open returns the template, with its index read.
func (o *origin) open(ctx context.Context) (_ *snapshotfmt.Template, err error) {
	manifest := o.kept(cache.ManifestFile, o.Digest)
	if manifest == nil && o.down != nil {
		return nil, o.down
	}
	if manifest == nil {
		if manifest, err = o.store.ReadManifest(ctx, string(o.Digest)); err != nil {
			return nil, err
		}
	}
	src := &source{store: o.store}
	t, err := snapshotfmt.Open(ctx, src, manifest)
	if err != nil {
		return nil, err
	}
	for _, layer := range t.Manifest.Layers {
		if layer.MediaType == snapshotfmt.MediaTypeIndex {
			src.of, src.index = layer.Digest, o.kept(cache.IndexFile, layer.Digest)
		}
	}
	_, err = t.Hot(ctx)
	return t, err
}

// base returns the template's page hashes, which it gets only once: from the store,
// or else from the files. It returns nil if not even the index is to be had.
func (o *origin) base(ctx context.Context) (*snapshotfmt.Base, error) {
	t, err := o.open(ctx)
	if err != nil {
		o.giveUp(err)
		return nil, errors.Join(context.Cause(ctx), o.readable(err))
	}
	for _, dir := range o.dirs {
		if hashes, err := os.ReadFile(filepath.Join(dir, cache.HashesFile)); err == nil {
			if base, err := t.ParseBase(ctx, hashes); err == nil {
				return base, nil
			}
		}
	}
	base, err := t.LoadBase(ctx)
	if err != nil && ctx.Err() == nil {
		o.noteFailure(err)
		if err = o.readable(err); err == nil {
			base, err = t.HashBase(ctx, o.files)
		}
	}
	if err == nil && len(o.dirs) > 0 {
		_ = atomicfile.WriteUnflushed(filepath.Join(o.dirs[0], cache.HashesFile), base.Hashes()) // at worst they are got again
	}
	return base, err
}

// noteFailure gives up on a store that is down, but not on one that lacks a blob.
func (o *origin) noteFailure(err error) {
	if !errors.Is(err, registry.ErrNotFound) {
		o.giveUp(err)
	}
}

// missing returns those of the blobs that the template's store cannot give.
func (o *origin) missing(ctx context.Context, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	lost, cause := blobs, o.down
	if o.down == nil {
		var err error
		if lost, err = Missing(ctx, o.store, blobs); ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if cause = registry.ErrNotFound; err != nil {
			o.giveUp(err)
			lost, cause = blobs, err
		}
	}
	if slices.ContainsFunc(lost, func(d ocispec.Descriptor) bool { return d.MediaType != snapshotfmt.MediaTypeInventory }) {
		return lost, o.readable(cause)
	}
	return lost, nil
}

// Missing returns the blobs that a store cannot give at their full size. It reads none.
func Missing(ctx context.Context, store registry.Store, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	missing := slices.Clone(blobs)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i, blob := range blobs {
		group.Go(func() error {
			size, err := store.StatBlob(ctx, blob.Digest)
			if err == nil && size == blob.Size {
				missing[i].Digest = ""
			}
			if errors.Is(err, registry.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	err := group.Wait()
	return slices.DeleteFunc(missing, func(d ocispec.Descriptor) bool { return d.Digest == "" }), err
}
