package host_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// pullFixture is a host, and a way to publish templates that it accepts.
type pullFixture struct {
	*host.Host
	t        *testing.T
	dirs     home.Dirs
	platform snapshotfmt.Platform
}

func newPullFixture(t *testing.T) *pullFixture {
	f, dir := &pullFixture{t: t}, t.TempDir()
	var err error
	f.dirs, err = home.Find(dir)
	f.check(err)
	choice, err := platform.Choose(f.dirs, "qemu")
	if err != nil {
		t.Skip(err)
	}
	f.platform, err = platform.Describe(choice.Driver, nil, "")
	f.check(err)
	f.Host, err = host.Open(host.Options{Home: dir, AllowEmulated: true})
	f.check(err)
	return f
}

func (f *pullFixture) check(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *pullFixture) publish(ref string, seed uint64) *snapshottest.Template {
	tpl := snapshottest.New(f.t, snapshottest.Options{Pages: 32, Seed: seed, Platform: f.platform})
	parsed, err := registry.ParseRef(ref)
	f.check(err)
	store, err := registry.Open(f.t.Context(), parsed, registry.Options{})
	f.check(err)
	storetest.Fill(f.t, store, tpl)
	_, err = registry.Publish(f.t.Context(), store, parsed.Tag, tpl.Manifest, registry.PublishOptions{})
	f.check(err)
	return tpl
}

func TestIncompatibleTemplateIsRefusedButExports(t *testing.T) {
	f, ref, dir := newPullFixture(t), "file://"+t.TempDir()+"/old:1", filepath.Join(t.TempDir(), "new", "dir")
	f.platform.VMMVersion, f.platform.SnapshotVersion = "2.0.0", "2.0"
	tpl := f.publish(ref, 0)
	for range 2 { // the second time it is cached
		if _, err := f.Pull(t.Context(), ref); !errors.Is(err, host.ErrIncompatible) || !strings.Contains(err.Error(), "2.0.0") {
			t.Errorf("got %v", err)
		}
		_, err := f.Export(t.Context(), ref, dir, host.ExportOptions{})
		f.check(err)
		snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, nil), tpl.Bundle)
	}
}

func TestExportOfASnapshotWithAProject(t *testing.T) {
	f, store, dir := newPullFixture(t), "file://"+t.TempDir(), t.TempDir()
	plain, bundle := f.publish(store+"/test:plain", 0), snapshottest.NewBundle(t, snapshottest.Options{Pages: 32, Platform: f.platform})
	bundle.Project = plain.Bundle.Memory
	dst := storetest.Open(t, store+"/test", registry.Options{})
	packed, err := snapshotfmt.Pack(t.Context(), bundle, dst, snapshotfmt.PackOptions{})
	f.check(err)
	_, err = registry.Publish(t.Context(), dst, "project", packed.Manifest, registry.PublishOptions{})
	f.check(err)
	for _, tag := range []string{"project", "plain"} {
		exported, err := f.Export(t.Context(), store+"/test:"+tag, dir, host.ExportOptions{})
		f.check(err)
		snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, exported.Config), bundle)
		bundle = plain.Bundle
	}
	if _, err := os.Stat(filepath.Join(dir, snapshotfmt.FileProject)); err == nil {
		t.Error("the first export's project is still there")
	}
}

func TestExportKeepsChangedFilesAndLeavesTheCacheAlone(t *testing.T) {
	f, store, dir := newPullFixture(t), t.TempDir(), t.TempDir()
	ref := "file://" + store + "/test:1"
	tpl := f.publish(ref, 0)
	_, err := f.Export(t.Context(), ref, dir, host.ExportOptions{})
	f.check(err)
	scratch := filepath.Join(dir, snapshotfmt.FileScratch)
	f.check(os.WriteFile(scratch, []byte("a day's work"), 0o600))
	if _, err := f.Export(t.Context(), ref, dir, host.ExportOptions{}); err == nil || !strings.Contains(err.Error(), "--force") {
		t.Errorf("got %v", err)
	}
	if kept, _ := os.ReadFile(scratch); string(kept) != "a day's work" {
		t.Error("the changed file was replaced")
	}

	f.check(os.RemoveAll(store))
	got, err := f.Export(t.Context(), ref, dir, host.ExportOptions{Force: true})
	f.check(err)
	snapshottest.RequireSameFiles(t, snapshotfmt.BundleIn(dir, nil), tpl.Bundle)
	if files, _ := os.ReadDir(dir); !got.Stale || len(files) != 5 {
		t.Errorf("got %+v, and files %v", got, files)
	}
}

func TestKeysInTheConfigurationHold(t *testing.T) {
	f, ref := newPullFixture(t), "file://"+t.TempDir()+"/test:1"
	f.publish(ref, 0)
	_, err := f.Pull(t.Context(), ref)
	f.check(err)
	key, err := sign.GenerateKey()
	f.check(err)
	public, err := key.Public().Encode()
	f.check(err)
	f.check(os.WriteFile(filepath.Join(f.dirs.Config, "ci.pub"), public, 0o600))
	f.check(os.WriteFile(f.dirs.ConfigFile(), []byte("keys: ci.pub\nallow_emulated: true\n"), 0o600))
	h, err := host.Open(host.Options{Home: f.dirs.Config})
	f.check(err)
	_, pullErr := h.Pull(t.Context(), ref)
	_, exportErr := h.Export(t.Context(), ref, t.TempDir(), host.ExportOptions{})
	_, syncErr := h.Sync(t.Context(), &host.Wanted{Templates: []host.WantedTemplate{{Ref: ref}}})
	for _, err := range []error{pullErr, exportErr, syncErr} {
		if !errors.Is(err, sign.ErrUntrusted) {
			t.Errorf("got %v", err)
		}
	}
}

func TestSyncFollowsTagsPinsAndOutlastsItsStore(t *testing.T) {
	f, proxy := newPullFixture(t), testserver.Proxy(t, testserver.Registry(t).URL)
	a, b := proxy.Host+"/a:nightly", proxy.Host+"/b:nightly"
	wanted := &host.Wanted{Templates: []host.WantedTemplate{{Ref: a, Warm: host.WarmAll}}}
	var latest *snapshottest.Template
	for seed := range uint64(2) {
		latest = f.publish(a, seed)
		results, err := f.Sync(t.Context(), wanted)
		if f.check(err); results[0].Template.Digest != string(latest.Digest) {
			t.Errorf("night %d: %+v", seed, results[0].Template)
		}
	}

	f.publish(b, 7)
	proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Stall })
	wanted.Templates, wanted.Deadline = append(wanted.Templates, host.WantedTemplate{Ref: b}), 300*time.Millisecond
	results, err := f.Sync(t.Context(), wanted)
	if !errors.Is(err, registry.ErrTemporary) || results[0].Err != nil || !results[0].Template.Stale || results[1].Err == nil {
		t.Errorf("got %+v, %v", results, err)
	}

	c := cache.Open(f.dirs, config.Default())
	_, err = c.GC(cache.GCOptions{All: true})
	f.check(err)
	if left, _ := c.List(); len(left) != 1 || left[0].Digest != latest.Digest {
		t.Errorf("gc left %+v", left)
	}
}

func TestReadWanted(t *testing.T) {
	read := func(text string) (*host.Wanted, error) {
		path := filepath.Join(t.TempDir(), "wanted.yaml")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return host.ReadWanted(path)
	}
	for text, want := range map[string]*host.Wanted{
		"\ufeffDeadline: 5m\r\ntemplates:\r\n- a:1\r\n- {ref: s3://bucket/b:2, warm: ALL, pool: 4}\r\n": {
			Deadline: 5 * time.Minute, Templates: []host.WantedTemplate{{Ref: "a:1"}, {Ref: "s3://bucket/b:2", Warm: host.WarmAll, Pool: 4}},
		},
		"- a:1":         {Templates: []host.WantedTemplate{{Ref: "a:1"}}},
		"templates: []": {},
	} {
		if got, err := read(text); err != nil || !cmp.Equal(got, want) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		"":                                     "lists no templates",
		"templates:\n- a\n- a:latest":          "line 2 too",
		"templates:\n- pool: 1":                "wanted.yaml:2",
		"templates:\n- 'a b'":                  "wanted.yaml:2",
		"templates:\n- ref: a\n  warm: tepid":  "wanted.yaml:3",
		"templates:\n- ref: a\n  pool: -1":     "wanted.yaml:3",
		"templates:\n- ref: a\n  unknown: yes": "wanted.yaml:3",
	} {
		if _, err := read(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestADigestThatIsNoLongerWantedIsCollected(t *testing.T) {
	f, repo := newPullFixture(t), "file://"+t.TempDir()+"/a"
	first := f.publish(repo+":v", 1)
	_, err := f.Pull(t.Context(), repo+":v")
	f.check(err)
	_, err = f.Sync(t.Context(), &host.Wanted{Templates: []host.WantedTemplate{{Ref: repo + "@" + string(first.Digest)}}})
	f.check(err)
	second := f.publish(repo+":v", 2)
	_, err = f.Sync(t.Context(), &host.Wanted{Templates: []host.WantedTemplate{{Ref: repo + ":v"}}})
	f.check(err)

	c := cache.Open(f.dirs, config.Default())
	_, err = c.GC(cache.GCOptions{})
	f.check(err)
	if left, _ := c.List(); len(left) != 1 || left[0].Digest != second.Digest {
		t.Errorf("gc left %+v", left)
	}
}

// A synthetic template is pulled, but no VMM can load it.
func TestAVersionThatDoesNotRestoreLeavesTheTagAlone(t *testing.T) {
	f, ref := newPullFixture(t), "file://"+t.TempDir()+"/a:v"
	first := f.publish(ref, 1)
	_, err := f.Pull(t.Context(), ref)
	f.check(err)
	f.publish(ref, 2)
	pool, err := f.NewPool(ref, host.PoolOptions{Size: 1})
	f.check(err)
	defer pool.Close()
	if err := pool.Refresh(t.Context()); err == nil || !strings.Contains(err.Error(), "warming") {
		t.Fatalf("got %v", err)
	}
	if got, err := f.Resolve(t.Context(), ref, host.StartOptions{}); got != string(first.Digest) {
		t.Errorf("the tag names %s: %v", got, err)
	}
}
