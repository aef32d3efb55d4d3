package publish_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/node/publish"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	page  = snapshotfmt.PageSize
	pages = 1024 // of memory, whose last quarter is free, and of the rootfs
	// overhead covers a snapshot's index, config, hashes and device state.
	overhead = 24 << 10
)

func parse(ref string) registry.Ref { return fatal.Must(registry.ParseRef(ref)) }

func dirRef(t *testing.T, name string) registry.Ref {
	return parse("file://" + t.TempDir() + "/" + name)
}

type node struct {
	*cache.Cache
	t    *testing.T
	dirs home.Dirs
}

func newNode(t *testing.T) *node {
	n := &node{t: t, dirs: fatal.Must(home.Find(t.TempDir()))}
	n.Cache = cache.Open(n.dirs, config.Default())
	t.Cleanup(func() { // lazy servers end by themselves
		for deadline := time.Now().Add(time.Minute); len(fatal.Must(n.List())) > 0 && time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
			fatal.Must(n.GC(cache.GCOptions{All: true}))
		}
	})
	return n
}

func (n *node) store(ref registry.Ref) registry.Store {
	return fatal.Must(registry.Open(n.t.Context(), ref, registry.Options{LocalDir: n.dirs.Store()}))
}

func (n *node) lease(ref registry.Ref, opts cache.Options) *cache.Lease {
	n.t.Helper()
	lease, err := n.Acquire(n.t.Context(), ref, opts)
	fatal.If(n.t, err)
	n.t.Cleanup(func() { lease.Close() })
	return lease
}

func (n *node) push(ref registry.Ref, tpl *snapshottest.Template) {
	storetest.Fill(n.t, n.store(ref), tpl)
	fatal.Must(registry.Publish(n.t.Context(), n.store(ref), ref.Tag, tpl.Manifest, registry.PublishOptions{}))
}

type sandbox struct {
	*snapshottest.Sandbox
	*node
	template publish.Template
	saved    snapshottest.Saved
}

func (n *node) start(ref registry.Ref) *sandbox {
	lease := n.lease(ref, cache.Options{})
	return &sandbox{
		Sandbox: snapshottest.Restore(n.t, lease.Bundle), node: n,
		template: publish.Template{Ref: ref, Digest: digest.Digest(lease.Digest), Bundle: lease.Bundle},
	}
}

// started publishes a new template as ref, and starts it on a new host.
func started(t *testing.T, ref registry.Ref) *sandbox {
	n := newNode(t)
	n.push(ref, snapshottest.New(t, snapshottest.Options{Pages: pages}))
	return n.start(ref)
}

// work reads 128 pages of the image, writes 48 to the disk, and frees a page. It
// returns the bytes that exist nowhere else.
func (s *sandbox) work() int64 {
	free, written := s.Memory[pages*3/4*page:], snapshottest.Noise(7, 7, 48*page)
	copy(free, fatal.Must(os.ReadFile(s.template.Bundle.Rootfs))[600*page:728*page])
	copy(free[130*page:], written)
	copy(s.Scratch[8*page:], written)
	copy(s.VMState, "later")
	clear(s.Memory[300*page : 301*page])
	return int64(len(written))
}

func (s *sandbox) try(opts publish.Options) (*publish.Result, error) {
	s.saved = s.Save(s.t)
	settings := *s.saved.Config
	settings.Sandbox = &snapshotfmt.Sandbox{ID: "abc", Labels: map[string]string{"team": "a"}}
	return publish.New(s.dirs, config.Default(), logging.New(s.t.Logf)).Publish(s.t.Context(), &publish.Capture{
		Config: &settings, Pages: s.saved.Pages, Changed: s.saved.Changed,
		VMState: s.saved.VMState, Scratch: s.saved.Scratch, Project: s.saved.Project, Template: s.template,
	}, opts)
}

func (s *sandbox) snapshot(opts publish.Options) *publish.Result {
	s.t.Helper()
	result, err := s.try(opts)
	fatal.If(s.t, err)
	return result
}

// requireOn restores the last snapshot on a host.
func (s *sandbox) requireOn(n *node, ref registry.Ref, opts cache.Options) *cache.Lease {
	s.t.Helper()
	lease := n.lease(ref, opts)
	snapshottest.RequireSameFiles(s.t, &lease.Bundle, s.saved.Bundle)
	return lease
}

func TestSnapshotStoresAndMovesOnlyWhatIsNew(t *testing.T) {
	for _, kind := range []string{storetest.Dir, storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) {
			place, key := storetest.NewSite(t, kind).NewPlace(t), fatal.Must(sign.GenerateKey())
			template, ref := parse(place.Ref("base:1")), parse(place.Ref("work:1"))
			s := started(t, template)
			fatal.Must(registry.Sign(t.Context(), s.store(template), "1", key))
			fresh := s.work()
			first := s.snapshot(publish.Options{Ref: ref, Signer: key})
			if first.Stored < fresh || first.Stored > fresh+overhead || first.Uploaded > first.Stored+overhead || first.Linked != first.Size-first.Stored {
				t.Errorf("%d new bytes gave %+v", fresh, first)
			}
			for _, lazy := range []bool{false, lazyfs.Available() == nil} {
				other, opts := newNode(t), cache.Options{Keys: sign.Keys{key.Public()}}
				other.lease(template, opts)
				if opts.Lazy, opts.NoFill = lazy, lazy; place.Proxy != nil {
					place.Proxy.Traffic()
				}
				lease := s.requireOn(other, ref, opts)
				if place.Proxy != nil {
					lease.Downloaded = place.Proxy.Traffic().BytesDown
				}
				if c := lease.Bundle.Config; lease.Downloaded > first.Stored*11/10 || c.FormatVersion != 1 || c.Sandbox.ID != "abc" || c.Provenance.Base != string(s.template.Digest) {
					t.Errorf("downloaded %d of %d bytes, and %+v", lease.Downloaded, first.Stored, c)
				}
			}

			s.Memory[5]++
			if second := s.snapshot(publish.Options{Ref: ref, Previous: first.Digest}); second.Stored > overhead || second.Uploaded > 2*overhead {
				t.Errorf("a second snapshot: %+v", second)
			}
			// Neither the template's removal nor the first snapshot's takes a pack that it needs.
			s.push(template, snapshottest.New(t, snapshottest.Options{Pages: 16, Seed: 5, ImageSeed: 5}))
			for _, name := range []registry.Ref{template, ref} {
				if pruned := fatal.Must(registry.Prune(t.Context(), s.store(name), registry.PruneOptions{Grace: -1})); len(pruned.Builds) != 1 {
					t.Errorf("pruned %+v", pruned)
				}
			}
			s.requireOn(newNode(t), ref, cache.Options{})
		})
	}
}

func TestHotSetIsTheTemplatesAndThenWhatChanged(t *testing.T) {
	s, ref := started(t, dirRef(t, "base:1")), dirRef(t, "work:1")
	s.Memory[0]++ // hot already
	s.Memory[900*page]++
	s.snapshot(publish.Options{Ref: ref})
	hotSet := func(ref registry.Ref) snapshotfmt.HotSet {
		manifest := fatal.Must(s.store(ref).ReadManifest(t.Context(), ref.Tag))
		return fatal.Must(fatal.Must(snapshotfmt.Open(t.Context(), s.store(ref), manifest)).Hot(t.Context()))
	}
	if got, want := hotSet(ref), hotSet(s.template.Ref).With(snapshotfmt.FileMemory, 900); fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTemplatesFilesAreNotReadAndItsHashesOnlyOnce(t *testing.T) {
	place := storetest.NewSite(t, storetest.OCI).NewPlace(t)
	s := started(t, parse(place.Ref("base:1")))
	s.work()
	// Files of zeros would fail any hash.
	for _, path := range []*string{&s.template.Bundle.Memory, &s.template.Bundle.Rootfs} {
		*path = filepath.Join(t.TempDir(), "zeros")
		fatal.Check(os.WriteFile(*path, make([]byte, pages*page), 0o600))
	}
	ref := s.template.Ref.WithTag("work")
	for _, wantReads := range []bool{true, false} {
		place.Proxy.Traffic()
		s.snapshot(publish.Options{Ref: ref, NoCache: true})
		got := place.Proxy.Traffic()
		readBlobs := slices.ContainsFunc(got.Log, func(r string) bool { return strings.HasPrefix(r, "GET ") && strings.Contains(r, "/blobs/sha256:") })
		if readBlobs != wantReads || got.BytesDown > 4*pages*16 { // hashes, and no pack
			t.Errorf("it read %d bytes: %q", got.BytesDown, got.Log)
		}
	}
	s.requireOn(newNode(t), ref, cache.Options{})

	place.Proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Deny })
	if _, err := s.try(publish.Options{Ref: dirRef(t, "work:1")}); !errors.Is(err, snapshotfmt.ErrCorrupt) {
		t.Errorf("with damaged files in place of the store: %v", err)
	}
}

func TestTemplateIsMadeAgainFromItsFiles(t *testing.T) {
	site := storetest.NewSite(t, storetest.OCI)
	for name, lose := range map[string]func(*sandbox, *storetest.Place){
		"the store is down": func(_ *sandbox, p *storetest.Place) {
			p.Proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Reset })
		},
		"it fails half way": func(_ *sandbox, p *storetest.Place) {
			p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
				if r.Method == http.MethodGet {
					return testserver.Alter
				}
				return testserver.None
			})
		},
		"it fails as packs are copied": func(s *sandbox, p *storetest.Place) {
			s.snapshot(publish.Options{Ref: dirRef(t, "first:1")})
			p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
				if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/") {
					return testserver.Deny
				}
				return testserver.None
			})
		},
		"it was pruned, and the cache deleted": func(s *sandbox, _ *storetest.Place) {
			s.template.Ref, s.template.Dir = dirRef(t, "base:1"), filepath.Join(t.TempDir(), "paused")
			fatal.Check(errors.Join(os.Rename(filepath.Dir(s.template.Bundle.Memory), s.template.Dir), os.RemoveAll(s.dirs.Cache)))
			s.template.Bundle = *snapshotfmt.BundleIn(s.template.Dir, s.template.Bundle.Config)
			s.Sandbox = snapshottest.Restore(t, s.template.Bundle)
		},
	} {
		place, other, ref := site.NewPlace(t), newNode(t), dirRef(t, "work:1")
		s := started(t, parse(place.Ref("base:1")))
		other.lease(s.template.Ref, cache.Options{})
		lose(s, place)
		fresh := s.work()
		result := s.snapshot(publish.Options{Ref: ref})
		if got := s.requireOn(other, ref, cache.Options{}).Downloaded; result.Stored > fresh+overhead || got > result.Stored {
			t.Errorf("%s: %+v, and a host with the template downloaded %d", name, result, got)
		}
		s.requireOn(newNode(t), ref, cache.Options{})
	}
}

func TestWhatCannotBeMadeAgainIsStoredAgain(t *testing.T) {
	for _, keepIndex := range []bool{true, false} {
		s, first := started(t, dirRef(t, "base:1")), dirRef(t, "first:1")
		s.work() // which leaves a page of an inherited pack unused
		s.snapshot(publish.Options{Ref: first})
		s = newNode(t).start(first)
		fatal.Check(os.RemoveAll(strings.TrimPrefix(first.Repository(), "file://")))
		if !keepIndex {
			fatal.Check(os.Remove(filepath.Join(filepath.Dir(s.template.Bundle.Memory), cache.IndexFile)))
		}
		s.Memory[0]++
		ref := dirRef(t, "second:1")
		s.snapshot(publish.Options{Ref: ref})
		s.requireOn(newNode(t), ref, cache.Options{})
	}
}

func TestLocalSnapshotNeedsNoOtherStoreAndStartsWithNoPull(t *testing.T) {
	s, ref := started(t, dirRef(t, "base:1")), parse("work:1")
	s.work()
	s.snapshot(publish.Options{Ref: ref})
	fatal.Check(os.WriteFile(s.saved.Pages, nil, 0o600)) // the capture's files are free again
	if lease := s.requireOn(s.node, ref, cache.Options{}); !lease.Cached || lease.Downloaded > 0 {
		t.Errorf("got %+v", lease)
	}
	for _, verdict := range fatal.Must(s.Verify(t.Context())) {
		if verdict.Damage != "" {
			t.Error(verdict.Damage)
		}
	}

	// A local build borrows its packs. A snapshot of it must not.
	borrower := parse("borrower:1")
	manifest := fatal.Must(s.store(s.template.Ref).ReadManifest(t.Context(), "1"))
	fatal.Must(registry.Publish(t.Context(), s.store(borrower), "1", manifest, registry.PublishOptions{Base: s.store(s.template.Ref)}))
	ref, origin := parse("borrower:2"), s.template.Ref
	s.template.Ref = borrower
	s.snapshot(publish.Options{Ref: ref, NoCache: true})
	fatal.Check(os.RemoveAll(strings.TrimPrefix(origin.Repository(), "file://")))
	fresh := newNode(t)
	fresh.Cache = cache.Open(home.Dirs{Data: s.dirs.Data, Cache: fresh.dirs.Cache}, config.Default())
	s.requireOn(fresh, ref, cache.Options{})
}

func TestTagThatWasJustMovedIsNotStaleOnThisHost(t *testing.T) {
	s, ref := started(t, dirRef(t, "base:1")), dirRef(t, "work:1")
	for _, noCache := range []bool{false, false, true} {
		s.Memory[0]++
		s.snapshot(publish.Options{Ref: ref, NoCache: noCache})
		if lease := s.requireOn(s.node, ref, cache.Options{}); lease.Cached == noCache {
			t.Errorf("got %+v", lease)
		}
	}
}

func TestSnapshotThatWasReplacedUnusedLeavesTheCache(t *testing.T) {
	s := started(t, dirRef(t, "base:1"))
	for range 3 {
		s.Memory[0]++
		s.snapshot(publish.Options{Ref: parse("work:1")})
	}
	fatal.Must(s.GC(cache.GCOptions{}))
	if infos := fatal.Must(s.List()); len(infos) != 2 {
		t.Errorf("the cache has %+v", infos)
	}
	if mode := fatal.Must(os.Stat(filepath.Join(s.dirs.Store(), "work"))).Mode(); mode.Perm() != 0o700 {
		t.Errorf("its store has mode %v", mode)
	}
}

func TestLazyTemplateIsNeverReadWithItsStoreDown(t *testing.T) {
	if err := lazyfs.Available(); err != nil {
		t.Skip(err)
	}
	place := storetest.NewSite(t, storetest.OCI).NewPlace(t)
	s := started(t, parse(place.Ref("base:1")))
	s.work()
	s.node = newNode(t)
	lazy := s.lease(s.template.Ref, cache.Options{Lazy: true, NoFill: true})
	s.template.Bundle = lazy.Bundle
	place.Proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Deny })
	ref := dirRef(t, "work:1")
	if _, err := s.try(publish.Options{Ref: ref}); !errors.Is(err, registry.ErrDenied) || !strings.Contains(err.Error(), "lazily") {
		t.Errorf("got %v", err)
	}
	place.Proxy.SetFaults(nil)
	s.snapshot(publish.Options{Ref: ref})
	s.requireOn(s.node, ref, cache.Options{})
	fatal.Must(os.ReadFile(lazy.Bundle.Rootfs)) // its server has not failed
}

func TestSecretsAreRefusedWhereverTheyLie(t *testing.T) {
	const token = "tok-4f9a2c7e1b"
	long := snapshottest.Noise(9, 9, 3*page)
	secrets := redact.New(map[string][]byte{"token": []byte(token + "\n"), "long": long})
	n, template := newNode(t), dirRef(t, "base:1")
	n.push(template, snapshottest.New(t, snapshottest.Options{Pages: pages}))
	for name, hide := range map[string]func(*sandbox){
		"memory":           func(s *sandbox) { copy(s.Memory[900*page+7:], token) },
		"adjacent pages":   func(s *sandbox) { copy(s.Memory[900*page-3:], token) },
		"distant pages":    func(s *sandbox) { copy(s.Memory[950*page-5:], token[:5]); copy(s.Memory[800*page:], token[5:]) },
		"distant blocks":   func(s *sandbox) { copy(s.Scratch[9*page-13:], token[:13]); copy(s.Scratch[20*page:], token[13:]) },
		"the device state": func(s *sandbox) { copy(s.VMState[4090:], token) },
		"the project":      func(s *sandbox) { s.Project = []byte("TOKEN=" + token) },
		"four pages": func(s *sandbox) {
			copy(s.Memory[990*page-100:], long[:100])
			for i := range 3 {
				copy(s.Memory[(900-2*i)*page:][:page], long[100+i*page:])
			}
		},
	} {
		s, ref := n.start(template), dirRef(t, "work:1")
		hide(s)
		_, err := s.try(publish.Options{Ref: ref, Secrets: secrets})
		if _, statErr := os.Stat(strings.TrimPrefix(ref.Repository(), "file://")); !errors.Is(err, publish.ErrSecret) || strings.Contains(err.Error(), token) || statErr == nil {
			t.Errorf("%s: got %v, and of the store %v", name, err, statErr)
		}
	}

	// Once the guest has wiped it, no pack of the snapshot that had it comes along.
	s, ref := n.start(template), dirRef(t, "work:1")
	s.work()
	copy(s.Memory[1000*page:], append(snapshottest.Noise(3, 3, 100), token...))
	with := s.snapshot(publish.Options{Ref: ref, Secrets: secrets, IncludeSecrets: true})
	clear(s.Memory[1000*page:])
	copy(s.Memory[1000*page:], token[5:]) // half is no secret
	without := s.snapshot(publish.Options{Ref: ref, Secrets: secrets, Previous: with.Digest})
	for d, want := range map[digest.Digest]bool{with.Digest: true, without.Digest: false} {
		m := fatal.Must(snapshotfmt.ParseManifest(fatal.Must(s.store(ref).ReadManifest(t.Context(), string(d)))))
		found := false
		for _, layer := range m.Layers {
			blob := fatal.Must(os.ReadFile(filepath.Join(strings.TrimPrefix(ref.Repository(), "file://"), "blobs/sha256", layer.Digest.Encoded())))
			found = found || bytes.Contains(blob, []byte(token)) // noise is stored as it is
		}
		if found != want || m.Template.Sandbox.HoldsSecrets != want {
			t.Errorf("the secret is there: %v, and the config says %+v", found, m.Template.Sandbox)
		}
	}
}

func TestProjectTravelsWithTheSnapshot(t *testing.T) {
	s, ref, copied := started(t, dirRef(t, "base:1")), dirRef(t, "work:1"), dirRef(t, "work:1")
	s.Project = snapshottest.Noise(8, 8, 100*page)
	copy(s.Memory[900*page:], s.Project[:50*page])
	if result := s.snapshot(publish.Options{Ref: ref}); result.Stored > 100*page+overhead {
		t.Errorf("got %+v", result)
	}
	fatal.Must(registry.Copy(t.Context(), s.store(copied), "1", s.store(ref), "1", registry.PublishOptions{}))
	fatal.Must(registry.Prune(t.Context(), s.store(copied), registry.PruneOptions{Grace: -1}))
	s.requireOn(s.node, ref, cache.Options{Offline: true})
	s.requireOn(newNode(t), copied, cache.Options{Lazy: true, NoFill: true})
	if c := s.requireOn(newNode(t), copied, cache.Options{}).Bundle.Config; c.FormatVersion != 2 || !c.Sandbox.Project {
		t.Errorf("got %+v", c)
	}

	s = newNode(t).start(copied)
	s.Memory[0]++
	if result := s.snapshot(publish.Options{Ref: copied.WithTag("2")}); result.Stored > overhead {
		t.Errorf("a snapshot of it: %+v", result)
	}
	s.requireOn(newNode(t), copied.WithTag("2"), cache.Options{})
}

func TestSnapshotsOfSnapshots(t *testing.T) {
	n, ref := newNode(t), dirRef(t, "work:1")
	n.push(ref, snapshottest.New(t, snapshottest.Options{Pages: 160}))
	var s *sandbox
	for depth := range 4 {
		s = n.start(ref)
		copy(s.Memory[depth*page:], snapshottest.Noise(uint64(depth), 20, page))
		if result := s.snapshot(publish.Options{Ref: ref}); result.Stored > overhead {
			t.Fatalf("at depth %d: %+v", depth, result)
		}
	}
	s.requireOn(newNode(t), ref, cache.Options{})
}

func TestPublishBesideAPruneThatSparesNothing(t *testing.T) {
	s, ref := started(t, dirRef(t, "base:1")), dirRef(t, "work:1")
	ctx, stop := context.WithCancel(t.Context())
	var pruning sync.WaitGroup
	defer pruning.Wait()
	defer stop()
	pruning.Go(func() {
		for store := s.store(ref); ctx.Err() == nil; time.Sleep(time.Millisecond) {
			_, _ = registry.Prune(ctx, store, registry.PruneOptions{Grace: -1}) // at first there is nothing to prune
		}
	})
	var previous digest.Digest
	for i := range 6 {
		copy(s.Memory[(800+i*20)*page:], snapshottest.Noise(uint64(i), 30, 30*page))
		previous = s.snapshot(publish.Options{Ref: ref, Previous: previous, NoCache: true}).Digest
		s.requireOn(newNode(t), ref, cache.Options{})
	}
}
