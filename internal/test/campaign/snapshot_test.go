package campaign

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/publish"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// series is one sandbox's snapshots, which take turns under one tag. Each has
// its number as the sandbox's id.
type series struct {
	*world
	job    job
	direct registry.Store
	saved  []snapshottest.Saved
	stored int // the one that the tag names, or -1
}

// runSnapshots starts a sandbox from the world's template, whose store has the
// same faults, and stores it under another name.
func (w *world) runSnapshots(schedules int) {
	s := &series{world: w, job: w.base, stored: -1}
	lease, err := s.job.cache().Acquire(w.t.Context(), w.base.Store, cache.Options{Refresh: true})
	fatal.If(w.t, err)
	defer lease.Close()
	sibling := func(ref registry.Ref) string { return strings.TrimSuffix(ref.Repository(), name) + "work" }
	target, direct := sibling(w.base.Store), sibling(w.direct.Ref())
	if w.place.Kind == storetest.Dir && w.random.IntN(2) == 0 {
		target, direct = "work", "file://"+filepath.Join(w.base.Home, "data/store/work")
	}
	if s.direct = storetest.Open(w.t, direct, registry.Options{}); w.place.Kind == storetest.S3 {
		s.direct = w.place.Direct(w.t, "work")
	}
	s.job.Store, err = registry.ParseRef(target)
	fatal.If(w.t, err)
	s.job.Kind = snapshot

	sandbox := snapshottest.Restore(w.t, lease.Bundle)
	for n := range schedules {
		for _, data := range [][]byte{sandbox.Memory, sandbox.Scratch} {
			copy(data[w.random.IntN(len(data)):], snapshottest.Noise(w.random.Uint64(), 0, 9000))
		}
		saved, config := sandbox.Save(w.t), *lease.Bundle.Config
		s.saved, config.Sandbox = append(s.saved, saved), &snapshotfmt.Sandbox{ID: fmt.Sprint(n)}
		s.job.Capture = &publish.Capture{
			Config: &config, Pages: saved.Pages, Changed: saved.Changed, VMState: saved.VMState, Scratch: saved.Scratch,
			Template: publish.Template{Ref: w.base.Store, Digest: digest.Digest(lease.Digest), Bundle: lease.Bundle},
		}
		trouble := w.pickTrouble(snapshot)
		err := w.runInTrouble(s.job, trouble)
		w.record(s.job, n, trouble, err)
		if s.check(n, err == nil); err != nil {
			fatal.If(w.t, s.job.run(w.t.Context()))
			s.check(n, true)
		}
	}
}

// check fails the test unless the tag names snapshot n, or after a failure what
// it did before, and unless the store and the host have only right bytes.
func (s *series) check(n int, succeeded bool) {
	t, now := s.t, -1
	t.Helper()
	if _, err := s.direct.ReadManifest(t.Context(), s.job.Store.Tag); !errors.Is(err, registry.ErrNotFound) {
		s.job.Previous = storetest.RequireWhole(t, s.direct)[s.job.Store.Tag]
		manifest, err := s.direct.ReadManifest(t.Context(), s.job.Store.Tag)
		fatal.If(t, err)
		template, err := snapshotfmt.Open(t.Context(), s.direct, manifest)
		fatal.If(t, err)
		bundle, err := template.Unpack(t.Context(), t.TempDir(), snapshotfmt.UnpackOptions{})
		fatal.If(t, err)
		now = s.identify(bundle)
	}
	if now != n && (succeeded || now != s.stored) {
		t.Fatalf("the tag names snapshot %d, after %d and a try at %d", now, s.stored, n)
	}
	s.stored = now

	lease, err := s.job.cache().Acquire(t.Context(), s.job.Store, cache.Options{Offline: !succeeded})
	if errors.Is(err, cache.ErrNotCached) {
		return
	}
	fatal.If(t, err)
	defer lease.Close()
	if cached := s.identify(&lease.Bundle); succeeded && cached != n {
		t.Fatalf("the host starts snapshot %d, and not %d", cached, n)
	}
}

// identify returns a snapshot's number, once it has proved to be that one.
func (s *series) identify(bundle *snapshotfmt.Bundle) int {
	n, err := strconv.Atoi(bundle.Config.Sandbox.ID)
	fatal.If(s.t, err)
	snapshottest.RequireSameFiles(s.t, bundle, s.saved[n].Bundle)
	return n
}
