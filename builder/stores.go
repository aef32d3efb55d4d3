package builder

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/publish"
	"github.com/sbxkit/sbxkit/registry"
)

// stores opens references.
type stores struct {
	dirs   home.Dirs
	config config.Config
	log    *slog.Logger
	// images says how to reach container images, which may come from mirrors.
	images registry.Options
	// destinations are what the job will write to.
	destinations []registry.Ref
}

// openStores follows the host's configuration but for its mirrors: a builder
// must see what the origin holds.
func openStores(homeDir string, logf func(format string, args ...any)) (s stores, err error) {
	if s.dirs, err = home.Find(homeDir); err == nil {
		s.config, err = config.Load(s.dirs)
	}
	s.log = logging.New(logf)
	s.images, s.config.Mirrors = s.config.Images(s.dirs, s.log), nil
	return s, err
}

func (s stores) open(ctx context.Context, ref registry.Ref) (registry.Store, error) {
	opts := s.config.Registry(s.dirs, s.log)
	opts.WillPush = slices.ContainsFunc(s.destinations, func(d registry.Ref) bool { return d.Repository() == ref.Repository() })
	return registry.Open(ctx, ref, opts)
}

// writing returns s for a job that will write to destinations.
func (s stores) writing(destinations ...registry.Ref) stores {
	s.destinations = destinations
	return s
}

// resolve returns the one or more templates that ref names, newest first.
func (s stores) resolve(ctx context.Context, ref registry.Ref) (registry.Store, []registry.Variant, error) {
	store, err := s.open(ctx, ref)
	if err != nil {
		return nil, nil, err
	}
	variants, err := registry.Variants(ctx, store, ref.TagOrDigest())
	return store, variants, err
}

// nearestFirst orders variants by their likeness to any of wanted: for the
// same hosts, then for the same architecture.
func nearestFirst(variants []registry.Variant, wanted ...registry.Variant) []registry.Variant {
	distance := func(v registry.Variant) int {
		switch {
		case slices.ContainsFunc(wanted, func(w registry.Variant) bool { return w.Label() == v.Label() }):
			return 0
		case slices.ContainsFunc(wanted, func(w registry.Variant) bool { return w.Platform.Arch == v.Platform.Arch }):
			return 1
		}
		return 2
	}
	return slices.SortedStableFunc(slices.Values(variants), func(a, b registry.Variant) int { return cmp.Compare(distance(a), distance(b)) })
}

// whole checks that a store has blobs, without reading them.
func whole(ctx context.Context, store registry.Store, blobs []ocispec.Descriptor) error {
	missing, err := publish.Missing(ctx, store, blobs)
	if err == nil && len(missing) > 0 {
		return fmt.Errorf("blob %s: %w in %s, or it is cut short", missing[0].Digest, registry.ErrNotFound, store.Ref().Repository())
	}
	return err
}
