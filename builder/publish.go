package builder

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/progress"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// packed is a template, and the stores that hold its blobs between them.
type packed struct {
	manifest []byte
	store    registry.Store
	base     registry.Store // or nil
}

// pack writes the snapshot's blobs to a store in the work directory, so that a
// build that fails or is killed leaves none behind.
func (b *build) pack(ctx context.Context) error {
	return b.stage(ctx, "pack", longStage, func(ctx context.Context, stage *Stage) error {
		ref, err := registry.ParseRef("file://" + filepath.Join(b.work.Path, "packed"))
		if err != nil {
			return err
		}
		staging, err := b.stores.open(ctx, ref)
		if err != nil {
			return err
		}
		base, err := b.loadBase(ctx)
		if err != nil {
			return err
		}
		template, err := snapshotfmt.Pack(ctx, b.bundle, staging, snapshotfmt.PackOptions{Hot: b.hot, Dormant: b.kernel.LibrarySize, Base: base, Inventory: b.inventory})
		if err != nil {
			return err
		}
		b.packed = packed{manifest: template.Manifest, store: staging}
		stage.Note = units.FormatSize(template.Stats.Total)
		if base != nil {
			b.packed.base = b.base.store
			stage.Note += fmt.Sprintf(", of which %s is new", units.FormatSize(template.Stats.New))
		}
		if err := b.describe(ctx, staging, template.Manifest); err != nil {
			return err
		}
		return b.gateSize(b.opts.Limits.MaxSize)
	})
}

// describe puts a template's figures in the result.
func (j *job) describe(ctx context.Context, source snapshotfmt.Source, manifest []byte) error {
	t, err := snapshotfmt.Open(ctx, source, manifest)
	if err != nil {
		return err
	}
	j.template, j.result.Digest, j.result.Config = t, t.Manifest.Digest, t.Config
	if j.result.Size, err = t.Stats(ctx); err == nil {
		j.result.Memory, err = t.MemoryMap(ctx)
	}
	return err
}

// compare puts the changes from the base in the result. They are only news, so
// a base that cannot be read for them fails nothing.
func (b *build) compare(ctx context.Context) error {
	if !b.opts.Compare || b.base == nil {
		return nil
	}
	return b.stage(ctx, "compare", shortStage, func(ctx context.Context, _ *Stage) (err error) {
		if b.result.Changes, err = difference(ctx, b.base.Template, b.template); err != nil {
			b.result.Changes = nil
			b.warn("the changes from the base are not known: %v", err)
		}
		return nil
	})
}

// store tags the template in the local store, and gives its files to the host
// cache, so that running it takes no unpacking.
func (b *build) store(ctx context.Context) error {
	return b.stage(ctx, "store", longStage, func(ctx context.Context, _ *Stage) error {
		if _, err := b.publish(ctx, b.opts.Tag, nil); err != nil || b.bundle == nil {
			return err
		}
		if err := cache.Open(b.dirs, b.stores.config).Adopt(ctx, b.opts.Tag, b.packed.manifest, b.bundle); err != nil {
			b.warn("the first run will have to unpack the template: %v", err)
		}
		return nil
	})
}

func (b *build) push(ctx context.Context) error {
	if !isSet(b.opts.Push) {
		return nil
	}
	return b.stage(ctx, "push", longStage, func(ctx context.Context, stage *Stage) (err error) {
		if b.result.Push, err = b.publish(ctx, b.opts.Push, b.bar("sending")); err != nil {
			return err
		}
		stage.Note = units.FormatSize(b.result.Push.Uploaded) + " uploaded"
		if linked := b.result.Push.Linked; linked > 0 {
			stage.Note += ", " + units.FormatSize(linked) + " linked"
		}
		return nil
	})
}

// publish signs the template in ref's store, verifies it there if that is its
// destination, and then moves the tag.
func (b *build) publish(ctx context.Context, ref registry.Ref, bar *progress.Bar) (*registry.Result, error) {
	store, err := b.stores.open(ctx, ref)
	if err != nil {
		return nil, err
	}
	options := registry.PublishOptions{From: []registry.Store{b.packed.store}, Base: b.packed.base, Signer: b.opts.Signer, Replace: b.opts.Replace}
	options.Own = b.parent != nil // the base's owner prunes it without knowing of this template
	finish := func() {}
	if bar != nil {
		options.Progress, finish = bar.Update, bar.Finish
	}
	defer finish()
	if b.opts.Verify && ref == b.opts.destination() {
		options.BeforeTag = func(ctx context.Context, d digest.Digest) error {
			finish()
			return b.verifyBuild(ctx, ref.WithDigest(d))
		}
	}
	result, err := registry.Publish(ctx, store, ref.Tag, b.packed.manifest, options)
	b.result.Signed = err == nil && b.opts.Signer != nil
	return result, err
}

func (b *build) verifyBuild(ctx context.Context, ref registry.Ref) error {
	options := VerifyOptions{Limits: b.opts.Limits, Clones: b.opts.Clones, Allow: b.opts.cloneAllow()}
	if b.opts.Signer != nil {
		options.Keys = append(options.Keys, b.opts.Signer.Public())
	}
	err := b.verify(ctx, ref, options, platform.Overrides{AllowEmulated: true})
	if errors.Is(err, snapshotfmt.ErrCorrupt) && b.result.Size.Inherited > 0 {
		b.warn("if the damage is in an inherited pack, build with --no-base")
	}
	return err
}

// reuse lets the last build stand, and does for it what else was asked.
func (b *build) reuse(ctx context.Context) error {
	b.result.Unchanged = true
	if err := b.describe(ctx, b.packed.store, b.packed.manifest); err != nil {
		return err
	}
	b.log.Printf("    nothing has changed since the build of %s (--no-cache builds again)", b.result.Config.Created.Local().Format(time.DateTime))
	b.platform = b.result.Config.Platform
	if err := errors.Join(b.gateHosts(), b.gateSize(b.opts.Limits.MaxSize)); err != nil {
		return err
	}
	// No rehearsal has timed it.
	b.opts.Verify = b.opts.Verify || b.opts.Limits.MaxRestore > 0
	var steps []func(context.Context) error
	if isSet(b.opts.CacheTo) {
		steps = append(steps, b.makeImage)
	}
	if b.opts.Signer != nil || b.opts.Verify && !isSet(b.opts.Push) {
		steps = append(steps, b.store)
	}
	return inOrder(ctx, append(steps, b.push)...)
}
