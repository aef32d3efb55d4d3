package campaign

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/publish"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const name = "web"

// The kinds of job. A push takes the template alone, and a copy its signature too.
const (
	push   = "push"
	mirror = "copy"
	prune  = "prune"
	pull   = "pull"
	gc     = "gc"
	// The schedules of these are apart from the others'.
	snapshot = "snapshot"
	lazy     = "lazy start"
)

var jobKinds = []string{push, mirror, prune, pull, gc, snapshot, lazy}

func freesSpace(kind string) bool { return kind == prune || kind == gc }

// job is one command, which can be handed to a process of its own.
type job struct {
	Kind string
	// Source has the template to push, and Store is the world's, with a tag.
	Source, Store registry.Ref
	Home          string
	// Proxy, if set, is how the job reaches S3.
	Proxy string
	// Impatient jobs give up soon, so that faults outlast their retries.
	Impatient bool
	// Capture is what a snapshot stores, and Previous the one before it.
	Capture  *publish.Capture
	Previous digest.Digest
	// Original is what a lazy start must read. With NoFill, only its reads download.
	Original *snapshotfmt.Bundle
	NoFill   bool
	// DieAt, if set, is the change to a filesystem at which the process is killed.
	DieAt int
}

const jobProcess = "campaign-job"

func init() {
	reexec.Register(jobProcess, func() int {
		var j job
		err := json.Unmarshal([]byte(os.Args[1]), &j)
		if err == nil && j.DieAt > 0 {
			dieAtChange(j.DieAt)
		}
		if err == nil {
			err = j.run(context.Background())
		}
		if err == nil {
			return 0
		}
		if fmt.Fprint(os.Stderr, err); errors.Is(err, registry.ErrTemporary) {
			return cli.ExitTemporary
		}
		return cli.ExitFailure
	})
}

func (j job) run(ctx context.Context) error {
	opts := registry.Options{Proxy: j.Proxy, RetryDelay: time.Millisecond, StallTimeout: time.Minute}
	if j.Impatient {
		opts.Attempts, opts.StallTimeout = 3, 400*time.Millisecond
	}
	switch j.Kind {
	case snapshot:
		return j.snapshot(ctx)
	case lazy:
		return j.startLazily(ctx)
	}
	store, err := registry.Open(ctx, j.Store, opts)
	if err != nil {
		return err
	}
	switch j.Kind {
	case prune:
		_, err = registry.Prune(ctx, store, registry.PruneOptions{KeepLast: 1, Grace: -1})
	case pull:
		err = j.pull(ctx)
	case gc:
		_, err = j.cache().GC(cache.GCOptions{All: true})
	default:
		err = j.publish(ctx, store)
	}
	return err
}

func (j job) publish(ctx context.Context, store registry.Store) error {
	source, err := registry.Open(ctx, j.Source, registry.Options{})
	if err != nil {
		return err
	}
	if j.Kind == mirror {
		_, err := registry.Copy(ctx, store, j.Store.Tag, source, j.Source.Tag, registry.PublishOptions{Replace: true})
		return err
	}
	manifest, err := source.ReadManifest(ctx, j.Source.Tag)
	if err == nil {
		_, err = registry.Publish(ctx, store, j.Store.Tag, manifest, registry.PublishOptions{From: []registry.Store{source}})
	}
	return err
}

// bound gives an impatient job a deadline, as a boot script would.
func (j job) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if j.Impatient {
		return context.WithTimeout(ctx, 2*time.Second)
	}
	return context.WithCancel(ctx)
}

func (j job) snapshot(ctx context.Context) error {
	ctx, cancel := j.bound(ctx)
	defer cancel()
	dirs, settings := j.host()
	_, err := publish.New(dirs, settings, nil).Publish(ctx, j.Capture, publish.Options{Ref: j.Store, Previous: j.Previous})
	return err
}

func (j job) pull(ctx context.Context) error {
	ctx, cancel := j.bound(ctx)
	defer cancel()
	lease, err := j.cache().Acquire(ctx, j.Store, cache.Options{Refresh: true})
	if err != nil {
		return err
	}
	return lease.Close()
}

func (j job) cache() *cache.Cache { return cache.Open(j.host()) }

func (j job) host() (home.Dirs, config.Config) {
	dirs, _ := home.Find(j.Home) // it is absolute
	settings := config.Default()
	if settings.Proxy = j.Proxy; j.Impatient {
		settings.LazyTimeout = time.Second
	}
	return dirs, settings
}
