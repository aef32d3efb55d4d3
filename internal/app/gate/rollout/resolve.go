package rollout

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry"
)

// A Resolver returns the version that a reference names now.
type Resolver func(ctx context.Context, ref string) (version string, _ error)

// InStores asks the stores, as this machine's configuration says to reach them.
func InStores(dirs home.Dirs, log *slog.Logger) Resolver {
	return func(ctx context.Context, text string) (string, error) {
		ref, err := registry.ParseRef(text)
		if err != nil {
			return "", err
		} else if ref.IsLocal() {
			return "", errkind.Mark(errors.New(text+" names no store: write HOST/REPO:TAG or s3://BUCKET/PREFIX/NAME:TAG"), registry.ErrBadRef)
		}
		settings, err := config.Load(dirs)
		if err != nil {
			return "", err
		}
		store, err := registry.Open(ctx, ref, settings.Registry(dirs, log))
		if err != nil {
			return "", err
		}
		// For a tag with variants this is the index, from which each node takes its own.
		manifest, err := store.ReadManifest(ctx, ref.TagOrDigest())
		if err != nil {
			return "", err
		}
		version := ref.WithDigest(digest.FromBytes(manifest))
		if _, err := registry.Variants(ctx, store, version.TagOrDigest()); err != nil {
			return "", err
		}
		return version.String(), nil
	}
}

// resolution is a store's last answer.
type resolution struct {
	ref, version string
	err          error
}

// poller follows one template's tag by itself, so that a slow store delays no other.
type poller struct {
	uid        string
	generation int64
	stop       context.CancelFunc
	last       atomic.Pointer[resolution]
}

func (c *controller) poll(ctx context.Context, t cluster.Template, previous *poller) *poller {
	p := &poller{uid: t.UID, generation: t.Generation}
	if previous != nil {
		previous.stop()
		if last := previous.last.Load(); last != nil && last.ref == t.Spec.Ref {
			p.last.Store(last)
		}
	}
	ctx, p.stop = context.WithCancel(ctx)
	c.polling.Go(func() {
		for ctx.Err() == nil {
			version, err := c.Resolve(ctx, t.Spec.Ref)
			if ctx.Err() == nil {
				p.last.Store(&resolution{t.Spec.Ref, version, err})
				c.changed.Raise()
			}
			_ = pace.Sleep(ctx, time.Duration(cmp.Or(t.Spec.PollSeconds, 60))*time.Second) // the loop sees its end
		}
	})
	return p
}
