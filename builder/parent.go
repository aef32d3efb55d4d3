package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/overlay"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// parent is the template that a recipe's "base" names. The build restores it,
// where another would boot an image.
type parent struct {
	*cache.Lease
	stored *base
}

// parentRef is for a recipe that has a base, which From replaces.
func (o *Options) parentRef() (registry.Ref, error) {
	name, place := o.From, "--from"
	if name == "" {
		name, place = o.Recipe.Base, fmt.Sprintf("%s:%d: base", o.Recipe.Path, o.Recipe.FromLine)
		if rest, relative := strings.CutPrefix(name, "file://."); relative {
			dir, _ := filepath.Abs(o.Recipe.Dir()) // without it, ParseRef refuses the name
			name = "file://" + filepath.Join(dir, "."+rest)
		}
	}
	ref, err := registry.ParseRef(name)
	switch {
	case err != nil:
		return ref, fmt.Errorf("%s: %w", place, err)
	case ref == o.Tag || ref == o.Push:
		return ref, fmt.Errorf("%s: the build would replace its own base, %s: give it another name or tag", place, ref)
	case o.Kernel != "":
		return ref, fmt.Errorf("--kernel has no effect on %s, whose base has booted already", o.Recipe.Path)
	}
	return ref, nil
}

// openParent stands in for the image and the kernel.
func (b *build) openParent(ctx context.Context) error {
	ref, _ := b.opts.parentRef() // complete has checked it
	lease, err := b.pullParent(ctx, ref)
	if err != nil {
		return fmt.Errorf("reading the base: %w", err)
	}
	b.parent = &parent{Lease: lease}
	config := lease.Bundle.Config
	if err := b.checkParent(config); err != nil {
		return invalidf("%s cannot be this recipe's base: %v", ref, err)
	}
	store, variants, err := b.stores.resolve(ctx, ref.WithDigest(digest.Digest(lease.Digest)))
	if err != nil {
		return fmt.Errorf("reading the base: %w", err)
	}
	template, err := snapshotfmt.Open(ctx, store, variants[0].Manifest)
	if err != nil {
		return err
	}
	b.parent.stored = &base{template, store}

	// This host's VMM saves it, but the guest has seen its CPU already.
	b.platform.GuestCPU, b.platform.CPUTemplate = config.Platform.GuestCPU, config.Platform.CPUTemplate
	from, s := config.Provenance, b.source
	s.name, s.digest, s.key, s.settings = from.Source, from.SourceDigest, lease.Digest, imageSettings(config.Process)
	b.kernel = &kernel.Kernel{Release: from.Kernel, Digest: from.KernelDigest}
	return b.gateHosts()
}

// pullParent takes the variant for the build's VMM, and trusts it as a host would.
func (b *build) pullParent(ctx context.Context, ref registry.Ref) (*cache.Lease, error) {
	keys, err := sign.LoadKeys(b.stores.config.Keys...)
	if err != nil {
		return nil, err
	}
	if keys = append(keys, b.opts.BaseKeys...); len(keys) > 0 && b.opts.Signer != nil {
		keys = append(keys, b.opts.Signer.Public())
	}
	bar := b.bar("downloading the base")
	defer bar.Finish()
	return cache.Open(b.dirs, b.stores.config).Acquire(ctx, ref, cache.Options{
		Refresh: true, Keys: keys, Progress: bar.Update, Log: logging.New(b.log.Printf),
		Accept: func(p snapshotfmt.Platform) error {
			if p.VMM != b.platform.VMM {
				return mark(fmt.Errorf("it was built with %s, and this build uses %s: add --vmm %[1]s", p.VMM, b.platform.VMM), platform.ErrIncompatible)
			}
			_, err := platform.Match(b.dirs, p, platform.Overrides{AllowEmulated: true})
			return err
		},
	})
}

func (b *build) checkParent(config *snapshotfmt.Config) error {
	switch {
	case !slices.Contains(config.Agent.Capabilities, wire.OpHold.String()):
		return errors.New("its agent is too old for that: build it again with this release")
	case b.parent.Bundle.Project != "":
		return errors.New("it is the snapshot of a sandbox that has a project mounted")
	}
	var kept []*snapshotfmt.Command
	if b.recipe.OnRestore == nil {
		kept = append(kept, config.OnRestore)
	}
	if b.recipe.Check == nil {
		kept = append(kept, config.Check)
	}
	for script := range scriptsOf(b.recipe) {
		runs := func(word string) bool { return word == script || strings.HasPrefix(word, "'"+script+"' ") }
		if slices.ContainsFunc(kept, func(c *snapshotfmt.Command) bool { return c != nil && slices.ContainsFunc(c.Argv, runs) }) {
			return fmt.Errorf("its on_restore or check runs %s, which a file of this recipe would replace: rename that file", script)
		}
	}
	return nil
}

// configOnParent keeps what the recipe does not set.
func (b *build) configOnParent() *snapshotfmt.Config {
	config, from := b.config(), b.parent.Bundle.Config
	config.Machine, config.Agent, config.Platform, config.Provenance.Base = from.Machine, from.Agent, b.platform, b.parent.Digest
	config.Start, config.OnRestore, config.Check = cmp.Or(config.Start, from.Start), cmp.Or(config.OnRestore, from.OnRestore), cmp.Or(config.Check, from.Check)
	config.ReadyURL = cmp.Or(config.ReadyURL, from.ReadyURL)
	config.SuggestedAllow = slices.Compact(slices.Sorted(slices.Values(slices.Concat(from.SuggestedAllow, config.SuggestedAllow))))
	return config
}

// warmUpParent is warmUp for a recipe that has a base. The base's on_restore does
// not run, since what that makes is one clone's own.
func (b *build) warmUpParent(ctx context.Context) error {
	dir, err := b.subdir()
	if err != nil {
		return err
	}
	bundle := snapshotfmt.BundleIn(dir, b.configOnParent())
	bundle.Rootfs = b.parent.Bundle.Rootfs
	var m *machine.Machine
	var v vm
	err = b.stage(ctx, "restore", shortStage, func(ctx context.Context, _ *Stage) (err error) {
		if err := b.searchFile("the base's image", bundle.Rootfs); err != nil {
			return err
		}
		if b.inventory, err = b.parent.stored.Inventory(ctx); err != nil {
			return fmt.Errorf("reading the base: %w", err)
		}
		if m, err = b.launchParent(dir, bundle.Scratch); err != nil {
			return err
		}
		if err := m.Connect(ctx); err != nil {
			return err
		}
		v = vm{m.Guest, bundle.Config, m.Explain}
		if err = m.Guest.Renew(ctx, "sbxkit-build"); err == nil {
			err = m.ServeNetwork(b.opts.network())
		}
		if err == nil {
			err = b.installCommands(ctx, v)
		}
		return m.Explain(err)
	})
	if m != nil {
		defer m.Close()
	}
	if err != nil {
		return err
	}
	if err := b.runRecipe(ctx, v); err != nil {
		return b.blameDisk(ctx, err)
	}
	return b.stage(ctx, "snapshot", shortStage, func(ctx context.Context, _ *Stage) error {
		bundle.Config.Created, b.bundle = time.Now().UTC(), bundle
		return saveClone(ctx, m, b.parent.Bundle.Memory, bundle)
	})
}

func (b *build) launchParent(dir, scratch string) (*machine.Machine, error) {
	if err := sparse.Copy(scratch, b.parent.Bundle.Scratch); err != nil {
		return nil, err
	}
	spec, err := machine.RestoreSpec(machine.NewID(), dir, b.parent.Bundle, scratch)
	if err != nil {
		return nil, err
	}
	process, err := machine.Launch(b.driver, spec)
	if err != nil {
		return nil, err
	}
	return machine.Own(b.driver, process, b.log.Quiet("console").Stream()), nil
}

// saveClone ends a guest that was restored from memory, and writes the bundle's
// memory and device state.
func saveClone(ctx context.Context, m *machine.Machine, memory string, bundle *snapshotfmt.Bundle) error {
	if err := m.Channel().Quiesce(ctx); err != nil {
		return m.Explain(fmt.Errorf("quieting the guest: %w", err))
	}
	frozen, err := m.Freeze(ctx)
	if err != nil {
		return err
	}
	pages := filepath.Join(filepath.Dir(bundle.Memory), "pages")
	if err := frozen.Save(ctx, pages, bundle.VMState); err != nil {
		return err
	}
	changed, err := frozen.Changed(ctx)
	if err := cmp.Or(err, m.Close()); err != nil {
		return err
	}
	return overlay.Flatten(ctx, bundle.Memory, memory, pages, changed)
}
