package daemon

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/version"
	"github.com/sbxkit/sbxkit/sandbox"
)

const plainText = "text/plain; charset=utf-8"

// health answers only if no pool is stuck holding its lock.
func (d *daemon) health(w http.ResponseWriter, _ *http.Request) error {
	d.pools.statuses()
	return respondWith(w, http.StatusOK, plainText, []byte("ok\n"))
}

// readiness names no causes, since it may be served to the network: a failed
// sandbox's last output is the owner's to read.
func (d *daemon) readiness(w http.ResponseWriter, _ *http.Request) error {
	var waiting []byte
	for _, p := range d.pools.statuses() {
		if !p.Ready {
			waiting = fmt.Appendf(waiting, "%s is not ready\n", p.Template)
		}
	}
	if waiting != nil {
		return respondWith(w, http.StatusServiceUnavailable, plainText, waiting)
	}
	return respondWith(w, http.StatusOK, plainText, []byte("ready\n"))
}

func (d *daemon) room(w http.ResponseWriter, _ *http.Request) error {
	room, err := d.Host.Room()
	if err != nil {
		return err
	}
	return respond(w, http.StatusOK, room)
}

// RoomMetrics calls sample with each figure of room, one metric after another.
func RoomMetrics(room host.Room, sample func(name, help, resource string, value int64)) {
	each := func(name, help string, value func(host.Resource) int64) {
		room.Each(func(resource string, r host.Resource) {
			if value(r) != sandbox.Unlimited {
				sample("room_"+name, help+" Memory and disk are in bytes.", resource, value(r))
			}
		})
	}
	each("limit", "What sandboxes may take together.", func(r host.Resource) int64 { return r.Limit })
	each("used", "What sandboxes with a user take.", func(r host.Resource) int64 { return r.Used })
	each("waiting", "What sandboxes in pools take.", func(r host.Resource) int64 { return r.Waiting })
	each("free", "What a start can have, if waiting sandboxes give way.", func(r host.Resource) int64 { return r.Free })
}

// metrics writes Prometheus's text format itself. The client library sets up its
// registry when a program starts, which every restore would pay for twice: in the
// CLI and in the supervisor.
func (d *daemon) metrics(w http.ResponseWriter, _ *http.Request) error {
	counts, err := d.countSandboxes()
	if err != nil {
		return err
	}
	var page exposition
	page.family("sbx_build_info", "gauge", "The daemon's version.")
	page.sample("", 1, "version", version.String())
	page.family("sbx_sandboxes", "gauge", "Sandboxes on the host. Failed ones are those still remembered.")
	for _, state := range []host.State{host.StateStarting, host.StateWarm, host.StateRunning, host.StatePaused, host.StateFailed} {
		page.sample("", counts[state], "state", string(state))
	}
	if room, err := d.Host.Room(); err == nil { // without it, these series have a gap
		RoomMetrics(room, func(name, help, resource string, value int64) {
			if page.name != "sbx_"+name {
				page.family("sbx_"+name, "gauge", help)
			}
			page.sample("", value, "resource", resource)
		})
	}
	page.pools(d.pools.statuses())
	d.claims.write(&page)
	return respondWith(w, http.StatusOK, "text/plain; version=0.0.4; charset=utf-8", page.Bytes())
}

type exposition struct {
	bytes.Buffer
	name string // of the family being written
}

func (e *exposition) family(name, kind, help string) {
	e.name = name
	fmt.Fprintf(e, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, help, kind)
}

// sample takes labels as pairs of name and value.
func (e *exposition) sample(suffix string, value any, labels ...string) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	var pairs []string
	for pair := range slices.Chunk(labels, 2) {
		pairs = append(pairs, pair[0]+`="`+escape.Replace(strings.ToValidUTF8(pair[1], "?"))+`"`)
	}
	fmt.Fprintf(e, "%s%s{%s} %v\n", e.name, suffix, strings.Join(pairs, ","), value)
}

func (e *exposition) pools(pools []host.PoolStatus) {
	number := map[bool]int{true: 1}
	each := func(name, kind, help string, value func(host.PoolStatus) any) {
		e.family("sbx_pool_"+name, kind, help)
		for _, p := range pools {
			e.sample("", value(p), "template", p.Template)
		}
	}
	each("size", "gauge", "Sandboxes that should wait.", func(p host.PoolStatus) any { return p.Size })
	each("idle", "gauge", "Sandboxes that wait.", func(p host.PoolStatus) any { return p.Idle })
	each("stale", "gauge", "Waiting sandboxes of an older version.", func(p host.PoolStatus) any { return p.Stale })
	each("ready", "gauge", "Whether the pool has been full once.", func(p host.PoolStatus) any { return number[p.Ready] })
	each("failing", "gauge", "Whether the last refresh or warming failed.", func(p host.PoolStatus) any { return number[p.Error != ""] })
	each("hits_total", "counter", "Claims that found a sandbox waiting.", func(p host.PoolStatus) any { return p.Hits })
	each("misses_total", "counter", "Claims that found none.", func(p host.PoolStatus) any { return p.Misses })
	each("failures_total", "counter", "Sandboxes that did not warm, or died waiting.", func(p host.PoolStatus) any { return p.Failures })
	e.family("sbx_pool_info", "gauge", "The version being served.")
	for _, p := range pools {
		e.sample("", 1, "template", p.Template, "digest", p.Digest)
	}
}

// otherTemplates labels claims of templates with no pool, so that clients cannot
// make new series.
const otherTemplates = "other"

// claimBuckets are in seconds.
var claimBuckets = [...]float64{.0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60}

// claimTimes is a histogram for each template.
type claimTimes struct {
	mu sync.Mutex
	by map[string]*histogram
}

type histogram struct {
	atMost                 [len(claimBuckets)]int64
	count, failed, refused int64
	sum                    float64
}

func (c *claimTimes) observe(template string, took time.Duration, err error) {
	if errors.Is(err, host.ErrNotWarm) {
		return // a miss, which its client goes on to restore
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.by == nil {
		c.by = map[string]*histogram{}
	}
	h := cmp.Or(c.by[template], &histogram{})
	if c.by[template] = h; err != nil {
		if h.failed++; errors.Is(err, host.ErrNoRoom) {
			h.refused++
		}
		return
	}
	h.count, h.sum = h.count+1, h.sum+took.Seconds()
	for i, bound := range claimBuckets {
		if took.Seconds() <= bound {
			h.atMost[i]++
		}
	}
}

func (c *claimTimes) write(page *exposition) {
	c.mu.Lock()
	defer c.mu.Unlock()
	templates := slices.Sorted(maps.Keys(c.by))
	page.family("sbx_claim_errors_total", "counter", "Claims that failed.")
	for _, t := range templates {
		page.sample("", c.by[t].failed, "template", t)
	}
	page.family("sbx_claim_refusals_total", "counter", "Of those, claims that the host had no room for.")
	for _, t := range templates {
		page.sample("", c.by[t].refused, "template", t)
	}
	page.family("sbx_claim_duration_seconds", "histogram", "Time from a claim's request to ready.")
	for _, t := range templates {
		h := c.by[t]
		for i, bound := range claimBuckets {
			page.sample("_bucket", h.atMost[i], "template", t, "le", fmt.Sprint(bound))
		}
		page.sample("_bucket", h.count, "template", t, "le", "+Inf")
		page.sample("_sum", h.sum, "template", t)
		page.sample("_count", h.count, "template", t)
	}
}
