package campaign

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

// The kinds of trouble.
const (
	network  = "network"
	killed   = "kill -9"
	fullDisk = "full disk"
)

// world is a store and a host, and what we know must be in them.
type world struct {
	*campaign
	t      *testing.T
	random *rand.Rand
	place  *storetest.Place
	direct registry.Store
	disk   storetest.Disk
	base   job

	tagged digest.Digest // what the tag names
	cached digest.Digest // what the host has for it, if anything
	// leased has the builds that a troubled push to S3 may still protect from pruning.
	leased map[digest.Digest]bool
}

func newWorld(t *testing.T, c *campaign, site storetest.Site, seed uint64) *world {
	w := &world{campaign: c, t: t, random: rand.New(rand.NewPCG(seed, 1)), place: site.NewPlace(t), disk: storetest.NewDisk(t, 8<<20)}
	w.base.Home, w.direct = filepath.Join(w.disk.Dir, "home"), w.place.Direct(t, name)
	switch site.Kind {
	case storetest.Dir:
		w.direct = storetest.Open(t, "file://"+w.disk.Dir+"/"+name, registry.Options{})
		w.base.Store = w.direct.Ref()
	case storetest.S3:
		w.base.Store, w.base.Proxy = w.place.Open(t, name).Ref(), w.place.Proxy.URL
	case storetest.OCI:
		w.base.Store = w.place.Open(t, name).Ref()
		w.place.Proxy.FollowRedirects(t)
	}
	if w.disk.Small {
		c.count(func(t *tally) { t.disks++ })
	}
	w.base.Source = storetest.Open(t, c.source, registry.Options{}).Ref()
	first := w.base
	first.Kind, first.Source = push, w.base.Source.WithTag("0")
	fatal.If(t, first.run(t.Context()))
	w.tagged, w.leased = c.templates[0].Digest, map[digest.Digest]bool{}
	return w
}

func (w *world) runSchedule() {
	j, n := w.base, w.random.IntN(len(w.templates))
	j.Kind = pick(w.random, push, push, mirror, prune, prune, pull, pull, pull, gc)
	j.Source = j.Source.WithTag(fmt.Sprint(n))
	if j.Kind == pull && w.cached == w.tagged { // it would have nothing to do
		j.Kind = gc
	}
	if j.Kind == gc && w.cached == "" { // nor would that
		j.Kind = pull
	}
	trouble := w.pickTrouble(j.Kind)
	running := w.holdCached(j)

	err := w.runInTrouble(j, trouble)
	if w.place.Kind == storetest.S3 && (j.Kind == push || j.Kind == mirror) && (err != nil || trouble == network) {
		w.leased[w.templates[n].Digest] = true
	}
	w.record(j, n, trouble, err)
	if err != nil && trouble == fullDisk && freesSpace(j.Kind) {
		w.t.Fatal("a job that frees space must work on a full disk")
	}
	w.check(j, w.templates[n].Digest, err == nil)
	if err != nil {
		fatal.If(w.t, j.run(w.t.Context()))
		w.check(j, w.templates[n].Digest, true)
	}
	if running != nil {
		w.requireRight(running)
	} else if j.Kind == gc && w.cached != "" {
		w.t.Fatal("gc left a template that nothing holds")
	}
}

func (w *world) record(j job, n int, trouble string, err error) {
	w.t.Logf("%s of %d, %s: %v", j.Kind, n, trouble, err)
	w.count(func(t *tally) {
		t.schedules++
		if t.tried[j.Kind+" "+trouble]++; err != nil {
			t.stopped[j.Kind+" "+trouble]++
		}
	})
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (w *world) pickTrouble(kind string) string {
	choices := []string{killed}
	if w.place.Proxy != nil && kind != gc {
		choices = append(choices, network, network)
	}
	if w.disk.Small && (w.place.Proxy == nil || kind == pull || kind == gc || kind == snapshot) {
		choices = append(choices, fullDisk)
	}
	return pick(w.random, choices...)
}

// holdCached sometimes stands for a sandbox that runs during the job.
func (w *world) holdCached(j job) *cache.Lease {
	if w.random.IntN(4) > 0 || w.cached == "" {
		return nil
	}
	lease, err := j.cache().Acquire(w.t.Context(), j.Store, cache.Options{Offline: true})
	fatal.If(w.t, err)
	return lease
}

func (w *world) runInTrouble(j job, trouble string) error {
	if w.place.Proxy != nil {
		defer w.place.Proxy.SetFaults(nil)
	}
	switch trouble {
	case network:
		j.Impatient = true
		w.place.Proxy.SetFaults(testserver.Seeded(w.random.Uint64(), pick(w.random, 0.1, 0.25, 0.5), testserver.Weather()...))
	case fullDisk:
		defer w.disk.Fill(w.t, 4096*w.random.Int64N(pick[int64](w.random, 2, 10, 50)))()
	case killed:
		return w.runAndKill(j)
	}
	return j.run(w.t.Context())
}

// runAndKill runs j as a process, which is killed at a random request or a
// random change to its disk, if it gets so far.
func (w *world) runAndKill(j job) error {
	at := 1 + w.random.IntN(map[string]int{push: 35, mirror: 60, prune: 20, pull: 35, gc: 20, snapshot: 90, lazy: 10}[j.Kind])
	if w.place.Proxy == nil || j.Kind == pull || j.Kind == gc || j.Kind == snapshot && at%3 == 0 {
		j.DieAt = at
	}
	j.Impatient = j.Kind == prune // so that the notice of a dead prune lapses soon
	encoded, err := json.Marshal(j)
	fatal.If(w.t, err)
	var stderr bytes.Buffer
	cmd := reexec.Command(jobProcess, string(encoded))
	cmd.Stderr = &stderr
	started := make(chan *os.Process, 1)
	if w.place.Proxy != nil && j.DieAt == 0 {
		var requests atomic.Int32
		last := pick(w.random, testserver.Reset, testserver.LostReply)
		w.place.Proxy.SetFaults(func(*http.Request) testserver.Fault {
			if int(requests.Add(1)) != at {
				return testserver.None
			}
			_ = (<-started).Kill() // it may just have ended
			return last
		})
	}
	fatal.If(w.t, cmd.Start())
	started <- cmd.Process
	err = cmd.Wait()
	gaveUp := j.Impatient && cmd.ProcessState.ExitCode() == cli.ExitTemporary
	if err != nil && !gaveUp && cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		w.t.Fatalf("%s failed with no fault: %v: %s", j.Kind, err, &stderr)
	}
	return err
}

// check fails the test unless the job did all or nothing, and all if it said so.
func (w *world) check(j job, pushed digest.Digest, succeeded bool) {
	w.t.Helper()
	switch j.Kind {
	case pull, gc:
		w.checkHost(j, succeeded)
	case prune:
		tags := w.checkStore(w.tagged, w.tagged)
		maps.DeleteFunc(tags, func(_ string, d digest.Digest) bool { return d == w.tagged || w.leased[d] })
		if succeeded && len(tags) > 1 { // it keeps the last build
			w.t.Fatalf("the prune left %v", tags)
		}
	default:
		if succeeded {
			w.tagged = pushed
		}
		w.checkStore(w.tagged, pushed)
	}
	if j.Kind == mirror && succeeded {
		variants, err := registry.Variants(w.t.Context(), w.direct, j.Store.Tag)
		fatal.If(w.t, err)
		_, err = registry.Verify(w.t.Context(), w.direct, variants[0], w.keys)
		fatal.If(w.t, err)
	}
}

func (w *world) checkStore(either, or digest.Digest) map[string]digest.Digest {
	w.t.Helper()
	tags := storetest.RequireWhole(w.t, w.direct)
	if w.tagged = tags[w.base.Store.Tag]; w.tagged != either && w.tagged != or {
		w.t.Fatalf("the tag names %q, and not %s or %s", w.tagged, either, or)
	}
	return tags
}

func (w *world) checkHost(j job, succeeded bool) {
	w.t.Helper()
	var now digest.Digest
	lease, err := j.cache().Acquire(w.t.Context(), j.Store, cache.Options{Offline: true})
	if !errors.Is(err, cache.ErrNotCached) {
		fatal.If(w.t, err)
		now = digest.Digest(lease.Digest)
		w.requireRight(lease)
	}
	allowed := []digest.Digest{w.cached, ""}
	if j.Kind == pull {
		allowed = []digest.Digest{w.cached, w.tagged} // it loses nothing that was cached
		if succeeded {
			allowed = allowed[1:]
		}
	}
	if !slices.Contains(allowed, now) {
		w.t.Fatalf("the host has %q, and not one of %q", now, allowed)
	}
	w.cached = now
}

// requireRight compares a lease's files with the built ones, and closes it.
func (w *world) requireRight(lease *cache.Lease) {
	w.t.Helper()
	defer lease.Close()
	snapshottest.RequireSameFiles(w.t, &lease.Bundle, w.template(digest.Digest(lease.Digest)).Bundle)
}

func (w *world) template(d digest.Digest) *snapshottest.Template {
	w.t.Helper()
	i := slices.IndexFunc(w.templates, func(tpl *snapshottest.Template) bool { return tpl.Digest == d })
	if i < 0 {
		w.t.Fatalf("the host has %s, which was never built", d)
	}
	return w.templates[i]
}
