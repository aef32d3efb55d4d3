package cache

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Adopt takes in the files that a manifest was just packed from and published
// as ref, so that it needs no pull. They are linked where that is possible, and
// must never be written to again.
func (c *Cache) Adopt(ctx context.Context, ref registry.Ref, manifest []byte, bundle *snapshotfmt.Bundle) error {
	if err := c.adopt(ctx, ref, manifest, func(e *entry) error { return e.take(bundle) }); err != nil {
		return fmt.Errorf("caching %s: %w", ref, err)
	}
	return nil
}

func (c *Cache) adopt(ctx context.Context, ref registry.Ref, manifest []byte, take func(*entry) error) error {
	store, err := registry.Open(ctx, ref, c.config.Registry(c.dirs, logging.Discard))
	if err != nil {
		return err
	}
	e, err := c.createEntry(manifest)
	if err != nil {
		return err
	}
	defer e.close()
	template, _, err := e.open(ctx, store)
	if err != nil {
		return err
	}
	if err := e.writeHot(ctx, template); err != nil {
		return err
	}
	if err := e.locked(ctx, func() error { return take(e) }); err != nil {
		return err
	}
	previous := c.recall(ref)
	if err := c.remember(ref, e.manifest.Digest); err != nil {
		return err
	}
	// An author's edit loop would otherwise fill the cache with dead builds.
	if previous != "" && previous != e.manifest.Digest {
		if _, err := c.GC(GCOptions{only: previous}); err != nil {
			return err
		}
	}
	if e.whole() {
		e.afterPull(logging.Discard)
	} else {
		c.trim(logging.Discard)
	}
	return nil
}

func (e *entry) take(bundle *snapshotfmt.Bundle) error {
	if e.whole() {
		return nil
	}
	if err := e.empty(); err != nil {
		return err
	}
	for _, name := range e.files() {
		from, to := bundle.Path(name), e.path(name)
		if info, err := os.Lstat(from); err == nil && info.Mode().IsRegular() && os.Link(from, to) == nil {
			continue
		}
		if err := sparse.Copy(to, from); err != nil {
			return errors.Join(err, e.empty())
		}
	}
	if err := e.openToVMMs(); err != nil {
		return err
	}
	return e.markWhole(wholeState{Unflushed: bootID(), Hashed: true})
}
