package cache

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// serverName is what ps shows for a template's server.
const serverName = "sbx-lazyfs"

func init() { reexec.Register(serverName, serverMain) }

// errNoLazy means that the template must be pulled whole instead.
var errNoLazy = errors.New("no lazy start")

// serverSpec goes to the server on its standard input, since headers and proxy
// settings may hold credentials.
type serverSpec struct {
	Dirs   home.Dirs
	Config config.Config
	Ref    registry.Ref
	Digest digest.Digest
}

func (e *entry) place() lazyfs.Place {
	return lazyfs.Place{Dir: e.dir, Mount: e.cache.path(mountsDir, e.manifest.Digest.Encoded())}
}

func (a *acquisition) serveLazily(ctx context.Context, e *entry, lease *Lease) error {
	err := lazyfs.Available()
	if err == nil {
		err = e.prepare(ctx, a.opts.trusts)
	}
	if err == nil && !a.opts.NoFill && !e.place().Running() {
		var room *os.File
		if room, err = e.reserve(ctx); err == nil {
			room.Close() // the server reserves it again, when it begins to fill
		}
	}
	if err == nil {
		err = e.vetLenders(ctx, a.opts.Log)
	}
	var spec []byte
	if err == nil {
		spec, err = json.Marshal(serverSpec{e.cache.dirs, e.cache.config, a.ref, e.manifest.Digest})
	}
	if err == nil {
		launch := lazyfs.Launch{Name: serverName, Args: []string{string(e.manifest.Digest)}, Input: spec}
		lease.Watch, err = e.place().Connect(ctx, launch, !a.opts.NoFill)
	}
	if errors.Is(err, lazyfs.ErrUnavailable) {
		a.opts.Log.Warn("pulling all of "+a.ref.String()+", since lazy start needs FUSE", "error", err)
		return errNoLazy
	}
	if err != nil {
		return e.cache.explainFullDisk(err)
	}
	lease.Lazy, lease.Bundle = true, e.place().Bundle(lease.Bundle)
	return nil
}

// pruned reports whether the store has dropped a template that has not all
// arrived, whose sandboxes would then die at their first miss. A store that does
// not answer at once gets the benefit of the doubt.
func (a *acquisition) pruned(ctx context.Context, e *entry) bool {
	if _, err := os.Stat(e.path(wholeFile)); err == nil || !a.opts.Lazy || a.opts.Offline {
		return false
	}
	// A burst of clones asks once.
	if seen, err := os.Stat(e.path(seenFile)); err == nil && time.Since(seen.ModTime()) < 10*time.Second && e.place().Running() {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	opts := a.cache.config.Registry(a.cache.dirs, logging.Discard)
	opts.Attempts = 1
	store, err := registry.Open(ctx, a.ref, opts)
	if err == nil {
		_, err = store.Origin().ReadManifest(ctx, string(e.manifest.Digest))
	}
	if errors.Is(err, registry.ErrNotFound) {
		return true
	}
	e.markSeen()
	return false
}

func (e *entry) markSeen() { _ = os.WriteFile(e.path(seenFile), nil, 0o600) } // at worst the store is asked again

func serverMain() int {
	var spec serverSpec
	err := json.NewDecoder(os.Stdin).Decode(&spec)
	if err == nil {
		err = serve(context.Background(), spec)
	}
	if err != nil {
		serverLog.Warn(err.Error())
		return 1
	}
	return 0
}

var serverLog = logging.New(log.New(os.Stderr, "", 0).Printf)

func serve(ctx context.Context, spec serverSpec) error {
	e, err := Open(spec.Dirs, spec.Config).openEntry(spec.Digest)
	if err != nil {
		return err
	}
	defer e.close()
	return e.place().Serve(ctx, spec.Config.LazyTimeout, serverLog, func(ctx context.Context) (lazyfs.Pages, error) {
		opts := spec.Config.Registry(spec.Dirs, serverLog)
		opts.StallTimeout = spec.Config.LazyTimeout / 4 // so that one dead connection stops no sandbox
		store, err := registry.Open(ctx, spec.Ref, opts)
		if err != nil {
			return nil, err
		}
		d, err := e.startDownload(ctx, store, snapshotfmt.UnpackOptions{Background: true})
		if err != nil {
			return nil, err
		}
		return lazyPages{d}, nil
	})
}

// lazyPages is a download as a server uses it.
type lazyPages struct{ *download }

func (p lazyPages) Bundle() *snapshotfmt.Bundle { return p.entry.bundle() }

func (p lazyPages) Fetch(ctx context.Context, name string, offset, length int64) error {
	return p.entry.cache.explainFullDisk(p.source.retryFromOrigin(func() error { return p.download.Fetch(ctx, name, offset, length) }))
}

func (p lazyPages) Fill(ctx context.Context) error {
	unlock, err := flock.Wait(ctx, p.entry.path(fillLock), os.O_CREATE, nil)
	if err != nil {
		return err
	}
	defer unlock.Close()
	room, err := p.entry.reserve(ctx)
	if err != nil {
		return err
	}
	defer room.Close()
	if err := p.finish(ctx); errors.Is(err, errStartAgain) {
		return fmt.Errorf("%w: %w", lazyfs.ErrUnsound, err)
	} else if err != nil {
		return err
	}
	p.entry.afterPull(serverLog)
	return p.entry.makeDurable(ctx)
}
