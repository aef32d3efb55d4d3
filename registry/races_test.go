package registry_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

var raceRounds = 1

func signedPushesRaceBesideAPrune(t *testing.T, p *place) {
	builds := nights(t, 3)
	key, keys := newKey(t)
	p.Options.RetryDelay, p.Options.Logf = 10*time.Millisecond, nil
	for round := range raceRounds {
		var pushes, pruning sync.WaitGroup
		pushing, stop := context.WithCancel(t.Context())
		pruner := p.Open(t, "test")
		pruning.Go(func() {
			for pushing.Err() == nil {
				if _, err := registry.Prune(t.Context(), pruner, registry.PruneOptions{KeepLast: 1}); err != nil {
					t.Error(err)
				}
				time.Sleep(5 * time.Millisecond)
			}
		})
		for _, b := range builds {
			store := p.Open(t, "test")
			pushes.Go(func() {
				if _, err := b.push(t, store, "v", registry.PublishOptions{Signer: key, Replace: round%4 == 3}); err != nil {
					t.Error(err)
				}
			})
		}
		pushes.Wait()
		stop()
		pruning.Wait()
		storetest.RequireWhole(t, p.Direct(t, "test"))
		fatal.If(t, verifyTag(t, p.Direct(t, "test"), "v", keys))
	}
}

func writesTag(tag string) func(*http.Request) bool {
	return func(r *http.Request) bool {
		return r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/"+tag)
	}
}

// A whole prune comes just before the tag is written.
func tagsOutliveAPrune(t *testing.T, p *place) {
	key, keys := newKey(t)
	b := newBuild(t, snapshottest.Options{})
	for name, write := range map[string]func(registry.Store) error{
		"push": func(store registry.Store) error {
			_, err := b.push(t, store, "v", registry.PublishOptions{Signer: key})
			return err
		},
		"tag": func(store registry.Store) error {
			_, err := registry.Tag(t.Context(), store, string(b.Digest), "v", registry.TagOptions{})
			return err
		},
	} {
		direct := p.Direct(t, name)
		must(b.push(t, direct, "", registry.PublishOptions{Signer: key}))(t)
		reached, resume := pauseAt(p, writesTag("v"))
		store, done := p.Open(t, name), make(chan error)
		go func() { done <- write(store) }()
		<-reached
		must(registry.Prune(t.Context(), direct, registry.PruneOptions{Grace: -1}))(t)
		resume()
		fatal.If(t, <-done)
		wantEqual(t, "tags after "+name, len(storetest.RequireWhole(t, direct)), 2)
		fatal.If(t, verifyTag(t, direct, "v", keys))
	}
}

// The prune has taken its last look, and is about to delete what a push would find present.
func pushWaitsForADeletion(t *testing.T, p *place) {
	key, keys := newKey(t)
	b := newBuild(t, snapshottest.Options{})
	must(b.push(t, p.Direct(t, "test"), "", registry.PublishOptions{Signer: key}))(t)
	reached, resume := pauseAt(p, func(r *http.Request) bool {
		return r.Method == http.MethodDelete && strings.HasSuffix(r.URL.Path, b.Digest.Encoded())
	})
	wait := pruneInBackground(t, p)
	<-reached
	p.Options.Logf = func(format string, args ...any) {
		if strings.HasPrefix(fmt.Sprintf(format, args...), "waiting for a prune") {
			resume()
		}
	}
	_, err := b.push(t, p.Open(t, "test"), "v", registry.PublishOptions{Signer: key})
	resume()
	wait()
	fatal.If(t, err)
	wantTag(t, p.Direct(t, "test"), "v", b.Digest)
	fatal.If(t, verifyTag(t, p.Direct(t, "test"), "v", keys))
}

// A rival moves the tag back between our write and our look at it.
func losingARaceIsNoFailure(t *testing.T, p *place) {
	builds, direct := nights(t, 2), p.Direct(t, "test")
	for _, replace := range []bool{false, true} {
		builds[0].mustPush(t, direct, "v")
		var once sync.Once
		var written atomic.Bool
		p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
			if writesTag("v")(r) {
				written.Store(true)
			} else if written.Load() {
				once.Do(func() {
					if _, err := builds[0].push(t, direct, "v", registry.PublishOptions{}); err != nil {
						t.Error(err)
					}
				})
			}
			return testserver.None
		})
		must(builds[1].push(t, p.Open(t, "test"), "v", registry.PublishOptions{Replace: replace}))(t)
		wantTag(t, direct, "v", builds[1].Digest)
	}
}

// The store goes down as soon as it has taken the tag.
func aWrittenTagIsNoFailure(t *testing.T, p *place) {
	builds, direct := nights(t, 2), p.Direct(t, "test")
	builds[0].mustPush(t, direct, "v")
	var written atomic.Bool
	p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
		if written.Load() {
			return testserver.Unavailable
		}
		written.Store(writesTag("v")(r))
		return testserver.None
	})
	log := listen(p)
	builds[1].mustPush(t, p.Open(t, "test"), "v")
	wantTag(t, direct, "v", builds[1].Digest)
	wantEqual(t, "whether it warned", strings.Contains(log(), "could not be checked"), true)
}

// Allocations stand in for time, which a busy machine would distort.
func TestADirectoryCostsInProportionToItsTags(t *testing.T) {
	b := newBuild(t, snapshottest.Options{})
	cost := func(tags int) uint64 {
		dir := t.TempDir() + "/test"
		store := storetest.Open(t, "file://"+dir, registry.Options{})
		b.mustPush(t, store, "")
		var index ocispec.Index
		fatal.If(t, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "index.json")))(t), &index))
		newBuild(t, snapshottest.Options{Seed: 1}).mustPush(t, store, "")
		var both ocispec.Index
		fatal.If(t, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "index.json")))(t), &both))
		for i := range tags { // named ones that stay, and builds that go
			for j, tag := range []string{fmt.Sprint("t", i), fmt.Sprintf("build-20200101T000000.000Z-%012x", i)} {
				desc := both.Manifests[j]
				desc.Annotations = map[string]string{ocispec.AnnotationRefName: tag}
				index.Manifests = append(index.Manifests, desc)
			}
		}
		writeFile(t, filepath.Join(dir, "index.json"), string(must(json.Marshal(index))(t)))
		return allocatedBy(func() {
			wantEqual(t, "tags", len(must(registry.List(t.Context(), store))(t)[0].Tags), tags)
			wantEqual(t, "pruned", len(must(registry.Prune(t.Context(), store, registry.PruneOptions{}))(t).Builds), tags)
		})
	}
	if few, many := cost(100), cost(1000); many > 15*few {
		t.Errorf("ten times the tags took %d bytes in place of %d", many, few)
	}
}
