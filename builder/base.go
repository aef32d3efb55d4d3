package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// base is an earlier template whose pages a build does not store again.
type base struct {
	*snapshotfmt.Template
	store registry.Store
}

// findBase leaves b.base nil where there is none to inherit from.
func (b *build) findBase(ctx context.Context) error {
	if b.opts.NoBase {
		return nil
	}
	if b.parent != nil && !isSet(b.opts.Base) { // whoever made it chose every page anyway
		b.base = b.parent.stored
		return nil
	}
	ref := cmp.Or(b.opts.Base, b.opts.destination())
	store, variants, err := b.stores.writing(b.opts.Push).resolve(ctx, ref)
	switch {
	case err == nil:
	case isSet(b.opts.Base):
		return fmt.Errorf("reading the base: %w", err)
	case errors.Is(err, registry.ErrNotFound):
		return nil
	case errors.Is(err, snapshotfmt.ErrNotTemplate):
		b.warn("starting afresh: %v", err)
		return nil
	default:
		return b.dropBase(err)
	}
	variant, err := b.trusted(ctx, store, nearestFirst(variants, registry.Variant{Platform: b.platform}))
	if errors.Is(err, sign.ErrUntrusted) {
		b.warn("starting afresh, since a signed build inherits only from a signed base: %v", err)
		return nil
	}
	if err != nil {
		return fmt.Errorf("verifying the base: %w", err)
	}
	template, err := snapshotfmt.Open(ctx, store, variant.Manifest)
	b.base = &base{template, store}
	return err
}

// trusted returns the first variant that may be inherited from. Whoever can
// write to the store could plant pages in one, which a signature would then cover.
func (b *build) trusted(ctx context.Context, store registry.Store, variants []registry.Variant) (_ registry.Variant, err error) {
	if b.opts.Signer == nil {
		return variants[0], nil
	}
	keys := append(sign.Keys{b.opts.Signer.Public()}, b.opts.BaseKeys...)
	for _, variant := range variants {
		if _, err = registry.Verify(ctx, store, variant, keys); !errors.Is(err, sign.ErrUntrusted) {
			return variant, err
		}
	}
	return registry.Variant{}, err
}

// loadBase reads the base's index and page hashes, and asks whether its packs
// are there. It returns nil if there is nothing to inherit.
func (b *build) loadBase(ctx context.Context) (*snapshotfmt.Base, error) {
	if b.base == nil {
		return nil, nil
	}
	if err := whole(ctx, b.base.store, b.base.Manifest.Blobs()); err != nil {
		return nil, b.dropBase(err)
	}
	pages, err := b.base.LoadBase(ctx)
	if err != nil {
		return nil, b.dropBase(err)
	}
	b.result.Base = b.base.store.Ref().WithDigest(b.base.Manifest.Digest)
	return pages, nil
}

// dropBase goes on without a damaged base, so that the next build mends its
// tag. A store that is down is an error, unless the build needs no store.
func (b *build) dropBase(err error) error {
	damaged := errors.Is(err, registry.ErrNotFound) || errors.Is(err, snapshotfmt.ErrCorrupt) || errors.Is(err, snapshotfmt.ErrVersion)
	if !damaged && (isSet(b.opts.Push) || isSet(b.opts.Base) || errors.Is(err, context.Canceled)) {
		return fmt.Errorf("reading the base: %w", err)
	}
	b.base = nil
	b.warn("starting afresh, since the base cannot be read: %v", err)
	return nil
}
