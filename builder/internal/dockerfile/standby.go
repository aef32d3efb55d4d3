package dockerfile

import (
	"context"
	"crypto/rand"
	"os"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
)

// standby is the saved guest of which each RUN step gets a clone. It has never
// seen an image or a step, so any build with the same kind of VM can use it.
type standby struct {
	boot.Standby
	// id names its two files in the cache, so that those of two guests never meet.
	id string
}

// prepare finds or makes the standby guest, once. A build can do without.
func (r *vmRunner) prepare(ctx context.Context) {
	if r.prepared {
		return
	}
	r.prepared = true
	var err error
	if r.standby, err = r.loadStandby(ctx); err != nil && ctx.Err() == nil {
		r.Log.Printf("warning: each RUN step will boot, since no guest could be saved for them: %v", err)
	}
}

func (r *vmRunner) loadStandby(ctx context.Context) (*standby, error) {
	spec := r.Boot()
	key, err := spec.StandbyKey()
	if err != nil {
		return nil, err
	}
	key = "standby " + key
	if s := new(standby); r.cache.ReadNote(key, &s.id) {
		if !r.NoCache && s.find(r.cache) {
			return s, nil
		}
		s.forget(r.cache)
	}
	s := &standby{id: rand.Text()}
	if err = s.save(ctx, r.cache, spec); err == nil {
		err = r.cache.WriteNote(key, s.id)
	}
	if err != nil {
		s.forget(r.cache)
		return nil, err
	}
	return s, nil
}

// files maps keys in the cache to paths.
func (s *standby) files() map[string]*string {
	return map[string]*string{s.id + " memory": &s.Memory, s.id + " state": &s.State}
}

func (s *standby) find(cache *stepcache.Cache) (found bool) {
	for key, path := range s.files() {
		if *path, found = cache.Find(stepcache.Standbys, key); !found {
			return false
		}
	}
	return true
}

func (s *standby) forget(cache *stepcache.Cache) {
	for key, path := range s.files() {
		cache.Forget(stepcache.Standbys, key)
		os.Remove(*path)
	}
}

func (s *standby) save(ctx context.Context, cache *stepcache.Cache, spec boot.Spec) (err error) {
	spec.Dir = cache.TempPath()
	if err := os.Mkdir(spec.Dir, 0o700); err != nil {
		return err
	}
	defer os.RemoveAll(spec.Dir)
	if s.Standby, err = boot.SaveStandby(ctx, spec); err != nil {
		return diskspace.Explain(err, cache.TempDir())
	}
	for key, path := range s.files() {
		if *path, err = cache.File(stepcache.Standbys, key, func(kept string) error { return os.Rename(*path, kept) }); err != nil {
			return err
		}
	}
	return nil
}

// start returns a clone of the standby guest, or else boots one. It makes spec.Dir.
func (r *vmRunner) start(ctx context.Context, spec boot.Spec) (*boot.VM, error) {
	attempt := func(from *boot.Standby) (*boot.VM, error) {
		spec.Standby = from
		if err := os.RemoveAll(spec.Dir); err != nil {
			return nil, err
		}
		if err := os.Mkdir(spec.Dir, 0o700); err != nil {
			return nil, err
		}
		return boot.Start(ctx, spec)
	}
	if r.standby == nil {
		return attempt(nil)
	}
	m, restoreErr := attempt(&r.standby.Standby)
	if restoreErr == nil || ctx.Err() != nil {
		return m, restoreErr
	}
	// Only a boot that works shows that the fault is not the image's or the host's.
	m, err := attempt(nil)
	if err == nil {
		r.Log.Printf("warning: each RUN step will boot, since the guest that was saved for them did not start: %v", restoreErr)
		r.standby.forget(r.cache)
		r.standby = nil
	}
	return m, err
}
