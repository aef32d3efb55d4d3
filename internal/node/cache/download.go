package cache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// plan is how an entry is being filled. Every process that helps follows it.
type plan struct {
	// Boot is when the journal was begun. In another boot it may claim writes
	// that never reached the disk.
	Boot string `json:"boot"`
	// Shared names the files that are links to other entries'.
	Shared []string `json:"shared,omitempty"`
	// Seeds are the entries to copy pages from.
	Seeds []digest.Digest `json:"seeds,omitempty"`
	// Hashed says that all of those were hashed against their configs.
	Hashed bool `json:"hashed,omitempty"`
}

// errStartAgain means that what had arrived was dropped.
var errStartAgain = errors.New("the template's cached files were dropped while it was being pulled")

// download fills an entry.
type download struct {
	*snapshotfmt.Unpacker
	entry   *entry
	source  *source
	plan    plan
	journal *os.File
	seeds   []*entry
}

// prepare makes the plan, unless there is a good one. If reuse is not nil, it
// says which other entries may be drawn on.
func (e *entry) prepare(ctx context.Context, reuse func(*entry) bool) error {
	return e.locked(ctx, func() error {
		var p plan
		if e.whole() || readJSON(e.path(planFile), &p) && p.Boot == bootID() && e.hasFiles() {
			return nil
		}
		if err := e.empty(); err != nil {
			return err
		}
		p = plan{Boot: bootID()}
		if reuse != nil {
			p.Shared, p.Seeds = e.borrow(reuse)
		}
		for _, name := range append(e.files(), journalFile) {
			f, err := os.OpenFile(e.path(name), os.O_RDONLY|os.O_CREATE, fileMode)
			if err != nil {
				return err
			}
			f.Close()
		}
		if err := e.openToVMMs(); err != nil {
			return err
		}
		return atomicfile.WriteJSON(e.path(planFile), p)
	})
}

func (e *entry) hasFiles() bool {
	_, err := e.stamps()
	_, journalErr := os.Stat(e.path(journalFile))
	return err == nil && journalErr == nil
}

// fileMode lets QEMU open memory for writing, which it never does, and a jailed
// Firecracker read as another user. The directories keep everyone else out.
const fileMode = 0o644

func (e *entry) openToVMMs() error {
	for _, name := range e.files() {
		if err := os.Chmod(e.path(name), fileMode); err != nil {
			return err
		}
	}
	return nil
}

// startDownload follows the plan. It also works on an entry that another
// process has just made whole, and then has nothing to do.
func (e *entry) startDownload(ctx context.Context, store registry.Store, opts snapshotfmt.UnpackOptions) (*download, error) {
	template, src, err := e.open(ctx, store)
	if err != nil {
		return nil, err
	}
	d := &download{entry: e, source: src}
	if err := src.retryFromOrigin(func() error { return e.writeHot(ctx, template) }); err != nil {
		return nil, err
	}
	err = e.locked(ctx, func() (err error) {
		switch {
		case e.whole():
			opts.Have = e.files()
		case !readJSON(e.path(planFile), &d.plan):
			return errStartAgain
		default:
			if d.journal, err = os.OpenFile(e.path(journalFile), os.O_RDWR, 0); err != nil {
				return err
			}
			opts.Have, opts.Journal, opts.Seeds = d.plan.Shared, d.journal, d.openSeeds(ctx)
		}
		d.Unpacker, err = template.NewUnpacker(ctx, e.dir, opts)
		return err
	})
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// openSeeds passes over those that are gone or damaged: the store has it all.
func (d *download) openSeeds(ctx context.Context) []snapshotfmt.Seed {
	var seeds []snapshotfmt.Seed
	for _, seed := range d.plan.Seeds {
		e, err := d.entry.cache.openEntry(seed)
		if err != nil {
			continue
		}
		d.seeds = append(d.seeds, e)
		if template, _, err := e.open(ctx, nil); err == nil && e.whole() {
			if _, err := template.Hot(ctx); err == nil {
				seeds = append(seeds, snapshotfmt.Seed{Template: template, Bundle: e.bundle()})
			}
		}
	}
	return seeds
}

// finish downloads the rest and marks the entry whole. The caller holds the
// fill lock.
func (d *download) finish(ctx context.Context) error {
	e := d.entry
	if err := d.source.retryFromOrigin(func() error { return d.Fill(ctx) }); err != nil {
		return err
	}
	// Downloaded bytes have been verified; those from other entries have not.
	var damage error
	borrowed := len(d.plan.Shared)+len(d.plan.Seeds) > 0
	if borrowed && !e.whole() {
		if damage = e.bundle().Verify(ctx); damage != nil && !errors.Is(damage, snapshotfmt.ErrCorrupt) {
			return damage
		}
	}
	return e.locked(ctx, func() error {
		switch {
		case e.whole():
			return nil
		case d.journal == nil || !flock.IsAt(d.journal, e.path(journalFile)):
			return errStartAgain
		case damage != nil:
			return errors.Join(fmt.Errorf("%w, since a template that it drew on is damaged (run sbxpull cache verify): %w", errStartAgain, damage), e.empty())
		}
		return e.markWhole(wholeState{Unflushed: bootID(), Hashed: borrowed})
	})
}

func (d *download) close() {
	if d.Unpacker != nil {
		d.Close()
	}
	if d.journal != nil {
		d.journal.Close()
	}
	for _, seed := range d.seeds {
		seed.close()
	}
}

// pull makes the entry whole, and returns the bytes that it downloaded.
func (e *entry) pull(ctx context.Context, store registry.Store, opts *Options) (downloaded int64, err error) {
	unlock, err := flock.Wait(ctx, e.path(fillLock), os.O_CREATE, func() { opts.Log.Info("waiting for another pull of " + e.manifest.Template.Name) })
	if err != nil {
		return 0, err
	}
	defer unlock.Close()
	if e.whole() {
		return 0, nil
	}
	for _, reuse := range []func(*entry) bool{opts.trusts, nil} {
		if err = e.prepare(ctx, reuse); err != nil {
			break
		}
		var room *os.File
		if room, err = e.reserve(ctx); err != nil {
			break
		}
		var d *download
		if d, err = e.startDownload(ctx, store, snapshotfmt.UnpackOptions{Progress: opts.Progress}); err == nil {
			err = d.finish(ctx)
			downloaded += d.Downloaded() + d.source.indexRead.Load()
			d.close()
		}
		room.Close()
		if !errors.Is(err, errStartAgain) {
			break
		}
		opts.Log.Warn(err.Error())
	}
	if err != nil {
		return downloaded, e.cache.explainFullDisk(err)
	}
	e.afterPull(opts.Log)
	return downloaded, nil
}

// afterPull does what can wait until an entry is whole, and can fail harmlessly.
func (e *entry) afterPull(log *slog.Logger) {
	if err := scratch.Refill(e.path(spareDir), e.path(snapshotfmt.FileScratch)); err != nil {
		log.Warn("making a spare scratch disk", "error", err)
	}
	e.cache.trim(log)
}

// writeHot also reads the index, and so leaves it in the entry.
func (e *entry) writeHot(ctx context.Context, template *snapshotfmt.Template) error {
	hot, err := template.Hot(ctx)
	if err != nil {
		return err
	}
	return atomicfile.WriteUnflushed(e.path(hotFile), prefetch.Encode(hot.Urgent(template.Config)))
}
