// Package builder turns a recipe into a template, proves that it restores, and
// publishes it.
//
// A build goes through these stages, each with a deadline: inputs, dockerfile,
// rootfs, boot, start, ready, warmup, settle, snapshot, secrets, rehearsal,
// pack, compare, store and push. For a recipe with "base", restore takes the place
// of dockerfile, rootfs and boot. A verification has two: pull and verify.
package builder

import (
	"context"
	"fmt"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// build is one run of Build. Its stages fill it in from the top down.
type build struct {
	*job
	opts   Options
	recipe *recipe.Recipe

	driver      vmm.Driver
	cpuTemplate string
	platform    snapshotfmt.Platform
	kernel      *kernel.Kernel
	source      *source
	inputs      digest.Digest
	base        *base   // nil if there is none
	parent      *parent // nil unless the recipe has "base"

	rootfs    string
	inventory *snapshotfmt.Inventory
	bundle    *snapshotfmt.Bundle
	hot       snapshotfmt.HotSet
	packed    packed
}

// Build makes a template, tags it in the local store, and pushes it if asked
// to. A tag moves only to a whole template that passed its gates. Builds may
// run at the same time, also under one name.
//
// Once the work has begun, a Result is returned with an error too.
func Build(ctx context.Context, opts Options) (*Result, error) {
	if err := opts.complete(); err != nil {
		return nil, err
	}
	j, err := newJob(ctx, opts.Home, opts.CacheDir, opts.Log, redact.New(opts.Secrets))
	if err != nil {
		return nil, err
	}
	j.result.Ref = opts.Tag
	b := &build{job: j, opts: opts, recipe: opts.Recipe}
	return j.finish(b.run(ctx))
}

func (b *build) run(ctx context.Context) error {
	for _, warning := range b.recipe.Warnings {
		b.warn("%s", warning)
	}
	b.source = newSource(ctx)
	defer b.source.close()
	defer func() {
		if b.parent != nil {
			b.parent.Close()
		}
	}()
	if err := b.stage(ctx, "inputs", shortStage, b.gatherInputs); err != nil {
		return err
	}
	if b.packed = b.lastBuild(ctx); b.packed.manifest != nil {
		return b.reuse(ctx)
	}
	b.openLog()
	steps := []func(context.Context) error{b.makeImage, b.makeRootfs, b.warmUp}
	if b.parent != nil {
		steps = []func(context.Context) error{b.warmUpParent}
	}
	return inOrder(ctx, append(steps, b.searchSnapshot, b.rehearse, b.pack, b.compare, b.store, b.push)...)
}

func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// place names a command and its line for an error.
func (b *build) place(c *recipe.Command) string {
	return fmt.Sprintf("%s (%s:%d)", abridged(b.secrets.MaskString(c.String())), b.recipe.Path, c.Line)
}

func abridged(command string) string {
	if first, _, cut := strings.Cut(command, "\n"); cut || len(first) > 60 {
		return fmt.Sprintf("%.57s...", first)
	}
	return command
}
