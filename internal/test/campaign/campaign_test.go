package campaign

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

func TestFaults(t *testing.T) {
	if tally := run(t, 5, 8); len(tally.stopped) == 0 && tally.schedules > 8 {
		t.Error("no fault stopped any job")
	}
}

// campaign is what the worlds share.
type campaign struct {
	// templates are in source, each tagged with its index and signed. Most
	// inherit from the one before.
	templates []*snapshottest.Template
	source    string
	keys      sign.Keys

	mu    sync.Mutex
	tally tally
}

type tally struct {
	worlds, schedules, disks int
	// tried and stopped count by "job trouble".
	tried, stopped map[string]int
}

func run(t *testing.T, worlds, schedulesEach int) tally {
	c := newCampaign(t)
	// Under a second, a token's life is not announced, so it runs out unawares.
	hosted := testserver.RegistryOptions{TokenLife: 950 * time.Millisecond, RedirectLife: 300 * time.Millisecond}
	dir, s3 := storetest.NewSite(t, storetest.Dir), storetest.NewSite(t, storetest.S3)
	sites := []storetest.Site{dir, s3, storetest.NewSite(t, storetest.OCI), storetest.NewSite(t, storetest.OCI, hosted), dir, s3}
	t.Run("worlds", func(t *testing.T) {
		for seed := range worlds {
			site := sites[seed%len(sites)]
			t.Run(fmt.Sprintf("%d-%s", seed, site.Kind), func(t *testing.T) {
				t.Parallel()
				c.count(func(t *tally) { t.worlds++ })
				w := newWorld(t, c, site, uint64(seed))
				for range schedulesEach {
					w.runSchedule()
				}
				w.runSnapshots(schedulesEach / 4)
				w.runLazyStarts(schedulesEach / 10)
			})
		}
	})
	t.Logf("%d schedules", c.tally.schedules)
	for _, kind := range slices.Sorted(maps.Keys(c.tally.tried)) {
		t.Logf("%-16s tried %4d, stopped %4d", kind, c.tally.tried[kind], c.tally.stopped[kind])
	}
	return c.tally
}

func newCampaign(t *testing.T) *campaign {
	key, err := sign.GenerateKey()
	fatal.If(t, err)
	c := &campaign{source: "file://" + t.TempDir() + "/" + name, keys: sign.Keys{key.Public()}}
	c.tally.tried, c.tally.stopped = map[string]int{}, map[string]int{}
	source := storetest.Open(t, c.source, registry.Options{})
	for i := range 9 {
		opts := snapshottest.Options{Name: name, Pages: 16, Seed: uint64(i), ImageSeed: uint64(i / 3)}
		if i%3 > 0 {
			opts.Base = c.templates[i-1]
		}
		tpl := snapshottest.New(t, opts)
		storetest.Fill(t, source, tpl)
		_, err := registry.Publish(t.Context(), source, fmt.Sprint(i), tpl.Manifest, registry.PublishOptions{Signer: key})
		fatal.If(t, err)
		c.templates = append(c.templates, tpl)
	}
	return c
}

func (c *campaign) count(change func(*tally)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.tally)
}
