package cache_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	pageSize = snapshotfmt.PageSize
	// pullerName is this test binary as a process that pulls, to be killed.
	pullerName = "sbx-test-puller"
)

func TestMain(m *testing.M) {
	reexec.Register(pullerName, func() int {
		c := cache.Open(fatal.Must(home.Find(os.Args[1])), config.Default())
		_, err := c.Acquire(context.Background(), fatal.Must(registry.ParseRef(os.Args[2])), cache.Options{
			Refresh: true, Progress: func(done, _ int64) { fmt.Println(done) },
		})
		fatal.Check(err)
		return 0
	})
	m.Run()
}

// node is a host with a cache of its own.
type node struct {
	*cache.Cache
	t    *testing.T
	dirs home.Dirs
}

func newNode(t *testing.T, configure ...func(*config.Config)) *node {
	return nodeIn(t, t.TempDir(), configure...)
}

func nodeIn(t *testing.T, dir string, configure ...func(*config.Config)) *node {
	dirs, settings := fatal.Must(home.Find(dir)), config.Default()
	for _, change := range configure {
		change(&settings)
	}
	return &node{cache.Open(dirs, settings), t, dirs}
}

// lease acquires ref, and holds it until the test ends at the latest.
func (n *node) lease(ref registry.Ref, opts cache.Options) *cache.Lease {
	n.t.Helper()
	lease, err := n.Acquire(n.t.Context(), ref, opts)
	if err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { lease.Close() })
	return lease
}

// get acquires ref, requires it to be want, and lets it go.
func (n *node) get(ref registry.Ref, opts cache.Options, want *snapshottest.Template) *cache.Lease {
	n.t.Helper()
	lease := n.lease(ref, opts)
	if lease.Digest != string(want.Digest) {
		n.t.Fatalf("%s is %s, want %s", ref, lease.Digest, want.Digest)
	}
	snapshottest.RequireSameFiles(n.t, &lease.Bundle, want.Bundle)
	lease.Close()
	return lease
}

func (n *node) failure(ref registry.Ref, opts cache.Options) error {
	n.t.Helper()
	lease, err := n.Acquire(n.t.Context(), ref, opts)
	if err == nil {
		lease.Close()
		n.t.Fatalf("%s was acquired", ref)
	}
	return err
}

func (n *node) has(tpl *snapshottest.Template) bool {
	for _, info := range fatal.Must(n.List()) {
		if info.Digest == tpl.Digest {
			return info.Whole
		}
	}
	return false
}

// dirRef names a template in a new directory store.
func dirRef(t *testing.T, nameAndTag string) registry.Ref {
	return fatal.Must(registry.ParseRef("file://" + filepath.Join(t.TempDir(), nameAndTag)))
}

func publish(t *testing.T, ref registry.Ref, tpl *snapshottest.Template, signer ...*sign.PrivateKey) {
	publishWith(t, registry.Options{}, ref, tpl, signer...)
}

func publishWith(t *testing.T, opts registry.Options, ref registry.Ref, tpl *snapshottest.Template, signer ...*sign.PrivateKey) {
	store := fatal.Must(registry.Open(t.Context(), ref, opts))
	storetest.Fill(t, store, tpl)
	fatal.Must(registry.Publish(t.Context(), store, ref.Tag, tpl.Manifest, registry.PublishOptions{Signer: append(signer, nil)[0]}))
}

// served publishes a template to a real registry, and returns its reference
// through a proxy.
func served(t *testing.T, tpl *snapshottest.Template, opts ...testserver.RegistryOptions) (registry.Ref, *testserver.ProxyServer) {
	proxy := testserver.Proxy(t, testserver.Registry(t, opts...).URL)
	ref := fatal.Must(registry.ParseRef(proxy.Host + "/test:latest"))
	publish(t, ref, tpl)
	proxy.Traffic()
	return ref, proxy
}

// onLargestPack gives every read of a template's largest pack a fault.
func onLargestPack(tpl *snapshottest.Template, fault testserver.Fault) func(*http.Request) testserver.Fault {
	layers := fatal.Must(snapshotfmt.ParseManifest(tpl.Manifest)).Layers
	largest := layers[0]
	for _, layer := range layers {
		if layer.Size > largest.Size {
			largest = layer
		}
	}
	return func(r *http.Request) testserver.Fault {
		if strings.Contains(r.URL.Path, largest.Digest.Encoded()) {
			return fault
		}
		return testserver.None
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited a minute for %s", what)
		}
	}
}

// scribble changes a byte of a file, and hides that if quietly is set.
func scribble(path string, offset int64, quietly bool) {
	info, f := fatal.Must(os.Stat(path)), fatal.Must(os.OpenFile(path, os.O_RDWR, 0))
	defer f.Close()
	b := make([]byte, 1)
	fatal.Must(f.ReadAt(b, offset))
	fatal.Must(f.WriteAt([]byte{^b[0]}, offset))
	modified := info.ModTime()
	if !quietly {
		modified = modified.Add(time.Second)
	}
	fatal.Check(os.Chtimes(path, time.Time{}, modified))
}
