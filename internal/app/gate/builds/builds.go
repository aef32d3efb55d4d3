// Package builds makes templates from the steps that E2B's SDKs send. A caller's
// words become a Dockerfile that names only its own uploads, and an image that was
// fetched ahead, within the operator's allowlist and with none of the operator's credentials.
package builds

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry/sign"
)

const (
	// keptBuilds is how many of a tenant's builds are remembered, beside those that run.
	keptBuilds      = 64
	cleanUpInterval = time.Minute
)

// Config is what the operator decides.
type Config struct {
	Service *service.Service
	// Pull is as at host.Host.
	Pull func(ctx context.Context, ref string) (*host.Template, error)
	// Room is as at host.Host.
	Room func() (host.Room, error)
	// Signer, if set, signs the templates.
	Signer *sign.PrivateKey
	// Forget deletes a template from its store.
	Forget func(ctx context.Context, ref string) error
	Keys   tenant.Keys
	Dirs   home.Dirs
	// VMM and Kernel are as in builder.Options.
	VMM, Kernel string
	Log         *slog.Logger
}

// Builds runs every tenant's builds.
type Builds struct {
	Config
	ctx        context.Context
	background sync.WaitGroup
	// urlKey signs the URLs of uploads.
	urlKey []byte

	mu     sync.Mutex
	builds map[string][]*build // by tenant, oldest first
	// arriving are the bytes of each tenant's uploads that are under way.
	arriving map[string]int64
}

// Open returns Builds that end with ctx.
func Open(ctx context.Context, config Config) *Builds {
	b := &Builds{Config: config, ctx: ctx, urlKey: []byte(rand.Text()), builds: map[string][]*build{}, arriving: map[string]int64{}}
	b.Service.CountStored(b.uploaded)
	b.background.Go(b.cleanUpLoop)
	return b
}

// Wait returns when nothing is left of the builds, after their context has ended.
func (b *Builds) Wait() { b.background.Wait() }

// A tenant's directory holds nothing that a build cannot make or ask for again.
func (b *Builds) root() string                { return filepath.Join(b.Dirs.Cache, "gate") }
func (b *Builds) uploadsDir(id string) string { return filepath.Join(b.root(), id, "uploads") }
func (b *Builds) cacheDir(id string) string   { return filepath.Join(b.root(), id, "cache") }

// remember forgets the oldest build that does not run, if there are too many.
func (b *Builds) remember(t *tenant.Tenant, added *build) {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := b.builds[t.ID]
	if i := slices.IndexFunc(all, func(old *build) bool { return !old.running() }); i >= 0 && len(all) >= keptBuilds {
		all = slices.Delete(all, i, i+1)
	}
	b.builds[t.ID] = append(all, added)
}

func (b *Builds) find(t *tenant.Tenant, id string) *build {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, found := range b.builds[t.ID] {
		if buildID(found.id) == id {
			return found
		}
	}
	return nil
}

// begin counts a build as running if its tenant has room, and reports whether it is the only one.
func (b *Builds) begin(t *tenant.Tenant, next *build) (alone bool, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	count, memory := 0, next.memory
	for _, other := range b.builds[t.ID] {
		if other.running() && other != next {
			count, memory = count+1, memory+other.memory
		}
	}
	switch {
	case count >= t.Limits.Builds:
		return false, tenant.OverLimit("this key runs %d builds, and its limit is %d: wait for one", count, t.Limits.Builds)
	case memory > t.Limits.Memory:
		return false, tenant.OverLimit("this key's builds would have %s of memory, and its limit is %s", units.FormatSize(memory), units.FormatSize(t.Limits.Memory))
	}
	return count == 0, next.start()
}

func (b *Builds) cleanUpLoop() {
	for {
		owners, _ := os.ReadDir(b.root()) // there is none before the first upload or build
		for _, owner := range owners {
			if _, err := b.Keys.Find(owner.Name()); errors.Is(err, tenant.ErrUnknown) {
				b.removeAll(filepath.Join(b.root(), owner.Name()))
			}
			b.expireUploads(owner.Name())
		}
		if pace.Sleep(b.ctx, cleanUpInterval) != nil {
			return
		}
	}
}

func (b *Builds) removeAll(path string) {
	if err := os.RemoveAll(path); err != nil {
		b.Log.Warn("cleaning up after builds", "error", err)
	}
}

// diskUse skips what goes while it looks, and counts a file once however many names it has.
func diskUse(dir string) (size int64) {
	seen := map[uint64]bool{}
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			if stat := info.Sys().(*syscall.Stat_t); !seen[stat.Ino] {
				seen[stat.Ino], size = true, size+stat.Blocks*512
			}
		}
		return nil
	})
	return size
}
