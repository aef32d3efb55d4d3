package bench

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// BenchmarkFirstReply asks the debugging port of a Chromium that was just claimed.
// Each request has a connection of its own.
func BenchmarkFirstReply(b *testing.B) {
	ref, ctx := shipped(b, "chromium"), b.Context()
	h, err := host.Open(host.Options{Home: benchHome})
	fatal.If(b, err)
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	var first, later []time.Duration
	for range 9 {
		pool, err := h.NewPool(ref, host.PoolOptions{Size: 1})
		fatal.If(b, err)
		fatal.If(b, pool.Refresh(ctx))
		fatal.If(b, pool.Wait(ctx))
		time.Sleep(3 * time.Second)
		s, err := pool.Claim(ctx, host.StartOptions{Ports: []host.Port{{Guest: 9222}}})
		fatal.If(b, err)
		pool.Resize(0) // its refill would share the cores with the later replies
		get := func() time.Duration {
			return timed(func() {
				reply, err := client.Get(fmt.Sprintf("http://%s/json/version", s.Info().Ports[0].Address))
				fatal.If(b, err)
				defer reply.Body.Close()
				if _, err := io.Copy(io.Discard, reply.Body); err != nil || reply.StatusCode != http.StatusOK {
					b.Fatal(reply.Status, err)
				}
			})
		}
		first, later = append(first, get()), append(later, medians(9, get)[0])
		stopAndSettle(b, s.ID())
		pool.Close()
	}
	slices.Sort(first)
	slices.Sort(later)
	compareTimes(b, "Chromium's first reply after a claim", first[len(first)/2], "its later replies", later[len(later)/2], 3)
}
