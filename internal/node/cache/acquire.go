package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrNotCached is for Options.Offline.
var ErrNotCached = errors.New("it is not in the cache")

// Options say how to get a template. The zero value takes a cached tag as it
// is, and downloads whatever else whole.
type Options struct {
	// Refresh asks the store what a tag names, even if it is cached.
	Refresh bool
	// Offline never asks the store: the template is whole in the cache, or the
	// error is ErrNotCached.
	Offline bool
	// Lazy serves a template that is not whole yet. NoFill then downloads only
	// what is read.
	Lazy, NoFill bool
	// Durable flushes the template, so that after a reboot it needs no hashing.
	Durable bool
	// Keys, if there are any, must have signed the template under its name.
	Keys sign.Keys
	// Accept refuses a template that this host cannot restore.
	Accept func(snapshotfmt.Platform) error
	// BeforeFetch, if set, may refuse a template that is not whole on the host.
	BeforeFetch func(*snapshotfmt.Config) error
	// AnyPlatform takes the newest variant if Accept refuses them all.
	AnyPlatform bool
	// NoRecord leaves the reference on what it named before, until Remember.
	NoRecord bool

	Progress func(done, total int64)
	Log      *slog.Logger
}

// Lease is a template that may be restored.
type Lease struct {
	Bundle snapshotfmt.Bundle
	Digest string
	// Ref names it by digest, in its store.
	Ref string
	// Cached says that the template was whole on the host already, and Resolved
	// that the store was asked what the reference names.
	Cached, Resolved bool
	// Previous is what the tag named on this host before, if that was another template.
	Previous string
	// Lazy says that the memory and the rootfs are served on demand. Restore
	// them with vmm.Restore.SmallPages.
	Lazy bool
	// Downloaded counts the bytes of index and packs, unless Lazy.
	Downloaded int64
	// HotFile is for prefetch.Hot.
	HotFile string
	// Dir holds HotFile, ManifestFile and IndexFile.
	Dir string
	// SpareDir is where spare copies of the scratch disk are kept.
	SpareDir string
	// Hold keeps the template from eviction while any copy of it is open.
	Hold *os.File
	// Watch, if Lazy, keeps the server running while any copy of it is open. It
	// yields a reason, or EOF, when serving has failed, so each sandbox needs its own.
	Watch *os.File
}

// Close closes this process's Hold and Watch.
func (l *Lease) Close() error {
	if l.Watch != nil {
		l.Watch.Close()
	}
	return l.Hold.Close()
}

// Acquire returns the template that ref names, pulling it if need be. For one
// that is cached it reads a few small files, and hashes none of the large ones.
func (c *Cache) Acquire(ctx context.Context, ref registry.Ref, opts Options) (*Lease, error) {
	opts.Log = cmp.Or(opts.Log, logging.Discard)
	if opts.Accept == nil {
		opts.Accept = func(snapshotfmt.Platform) error { return nil }
	}
	a := &acquisition{cache: c, ref: ref, opts: &opts}
	lease, err := a.run(ctx)
	if err != nil {
		return nil, fmt.Errorf("pulling %s: %w", ref, err)
	}
	return lease, nil
}

type acquisition struct {
	cache *Cache
	ref   registry.Ref
	opts  *Options
	store registry.Store // opened when first needed
}

func (a *acquisition) run(ctx context.Context) (*Lease, error) {
	var refusal error
	// The local store is as near as the cache, and a digest never moves.
	if a.opts.Offline || a.ref.Digest != "" || !a.ref.IsLocal() && !a.opts.Refresh {
		var e *entry
		if e, refusal = a.recall(); e != nil && a.pruned(ctx, e) {
			e.close()
		} else if e != nil {
			lease, err := a.lease(ctx, e)
			// A half-pulled build may have been pruned since.
			if !errors.Is(err, registry.ErrNotFound) {
				return lease, err
			}
		}
	}
	if a.opts.Offline {
		return nil, cmp.Or(refusal, ErrNotCached)
	}
	e, err := a.resolve(ctx)
	if refusal != nil && Unreachable(err) {
		return nil, fmt.Errorf("the cached copy is refused: %w; and the store gives no other: %s", refusal, err.Error())
	}
	if err != nil {
		return nil, err
	}
	if a.opts.Lazy {
		e.markSeen()
	}
	lease, err := a.lease(ctx, e)
	if err != nil {
		return nil, err
	}
	lease.Resolved = true
	return lease, nil
}

// Unreachable reports whether err is the store's failure to give a template,
// and not a fault in the one that it gave.
func Unreachable(err error) bool {
	return errors.Is(err, registry.ErrTemporary) || errors.Is(err, registry.ErrDenied) ||
		errors.Is(err, registry.ErrNotFound) || errors.Is(err, context.DeadlineExceeded)
}

// recall returns the entry that the reference named before, or nil and maybe
// the reason why that one will not do.
func (a *acquisition) recall() (*entry, error) {
	d := a.cache.recall(a.ref)
	if d == "" {
		return nil, nil
	}
	e, err := a.cache.openEntry(d)
	if err != nil {
		return nil, nil //nolint:nilerr // it is pulled again
	}
	if err = e.signedAs(a.ref.Name(), a.opts.Keys); err == nil && !a.opts.AnyPlatform {
		err = a.opts.Accept(e.manifest.Template.Platform)
	}
	if err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (a *acquisition) openStore(ctx context.Context) (err error) {
	if a.store == nil {
		a.store, err = registry.Open(ctx, a.ref, a.cache.config.Registry(a.cache.dirs, a.opts.Log))
	}
	return err
}

// resolve asks the store, and refuses before anything large is read.
func (a *acquisition) resolve(ctx context.Context) (*entry, error) {
	if err := a.openStore(ctx); err != nil {
		return nil, err
	}
	variants, err := registry.Variants(ctx, a.store, a.ref.TagOrDigest())
	if err != nil {
		return nil, err
	}
	variant, err := Choose(variants, a.opts.Accept)
	if err != nil && !a.opts.AnyPlatform {
		return nil, err
	}
	if e, err := a.cache.openEntry(variant.Digest); err == nil {
		if e.signedAs(a.ref.Name(), a.opts.Keys) == nil {
			return e, nil
		}
		e.close()
	}
	var evidence *sign.Evidence
	if len(a.opts.Keys) > 0 {
		if evidence, err = registry.Verify(ctx, a.store, variant, a.opts.Keys); err != nil {
			return nil, err
		}
	}
	e, err := a.cache.createEntry(variant.Manifest)
	if err == nil && evidence != nil {
		if err = atomicfile.WriteJSON(e.signaturePath(a.ref.Name()), evidence); err != nil {
			e.close()
		}
	}
	return e, a.cache.explainFullDisk(err)
}

// Choose returns the first variant that accept takes. If there is none, it
// returns the first of all, and an error with the reason for each.
func Choose(variants []registry.Variant, accept func(snapshotfmt.Platform) error) (registry.Variant, error) {
	var refusals []error
	for _, v := range variants {
		err := accept(v.Platform)
		if err == nil || len(variants) == 1 {
			return v, err
		}
		refusals = append(refusals, fmt.Errorf("  %s: %w", v.Label(), err))
	}
	return variants[0], fmt.Errorf("none of its %d variants suits this host:\n%w", len(variants), errors.Join(refusals...))
}

// lease makes an entry ready to restore, and hands over its hold.
func (a *acquisition) lease(ctx context.Context, e *entry) (*Lease, error) {
	lease := &Lease{
		Bundle: *e.bundle(), Digest: string(e.manifest.Digest), Ref: a.ref.WithDigest(e.manifest.Digest).String(),
		Dir: e.dir, HotFile: e.path(hotFile), SpareDir: e.path(spareDir), Hold: e.hold,
	}
	if previous := a.cache.recall(a.ref); a.ref.Digest == "" && previous != e.manifest.Digest {
		lease.Previous = string(previous)
	}
	e.touch()
	var err error
	if lease.Cached, err = e.usable(ctx, a.opts.Log); err == nil && !lease.Cached {
		err = a.fetch(ctx, e, lease)
	}
	if err == nil && a.opts.Durable {
		err = e.makeDurable(ctx)
	}
	// Only now, so that a pull that fails leaves the tag on what it named before.
	if err == nil && !a.opts.NoRecord {
		err = a.remember(e)
	}
	if err != nil {
		lease.Close()
		if errors.Is(err, errNoRoom) {
			e.dropIfEmpty()
		}
		return nil, err
	}
	return lease, nil
}

func (a *acquisition) remember(e *entry) error {
	// An export must not take the tag from a template that this host can run.
	if a.opts.AnyPlatform && a.cache.recall(a.ref) != "" && a.opts.Accept(e.manifest.Template.Platform) != nil {
		return nil //nolint:nilerr // the tag stays as it is
	}
	return a.cache.Remember(a.ref, e.manifest.Digest)
}

func (a *acquisition) fetch(ctx context.Context, e *entry, lease *Lease) (err error) {
	if lease.Cached, err = e.assemble(ctx, a.opts.Log); err != nil || lease.Cached {
		return err
	}
	if a.opts.Offline {
		return ErrNotCached
	}
	if a.opts.BeforeFetch != nil {
		if err := a.opts.BeforeFetch(lease.Bundle.Config); err != nil {
			return err
		}
	}
	if a.opts.Lazy {
		if err = a.serveLazily(ctx, e, lease); !errors.Is(err, errNoLazy) {
			return err
		}
	}
	if err := a.openStore(ctx); err != nil {
		return err
	}
	lease.Downloaded, err = e.pull(ctx, a.store, a.opts)
	return err
}
