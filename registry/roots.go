package registry

import (
	"context"
	"slices"
)

// Below lists the repositories directly below root, which is the start of a
// reference: "file:///DIR", "s3://BUCKET[/PREFIX]" or "HOST[/PATH]". Many
// hosted registries do not allow that.
func Below(ctx context.Context, root string, opts Options) ([]Ref, error) {
	sample, err := under(root, "name")
	if err != nil {
		return nil, err
	}
	store, err := Open(ctx, sample, opts)
	if err != nil {
		return nil, err
	}
	r := store.repository()
	var names []string
	err = r.retryAs(ctx, "listing the templates in "+root, func() (err error) {
		names, err = r.backend.Siblings(ctx)
		return err
	})
	slices.Sort(names)
	var refs []Ref
	for _, name := range names {
		if ref, err := under(root, name); err == nil && ref.Name() == name {
			refs = append(refs, ref)
		}
	}
	return refs, err
}

// HasTags reports whether anything in the store has a tag.
func HasTags(ctx context.Context, store Store) (bool, error) {
	tags, err := store.repository().tags(ctx)
	return len(tags) > 0, err
}
