package vmmtest

import (
	"slices"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/vmm"
)

// Benchmark reports the median time of each phase of a restore: until Launch
// has returned, until the channel is open, and until request is answered.
func Benchmark(b *testing.B, driver vmm.Driver, spec vmm.Spec, request string) {
	samples := map[string][]time.Duration{}
	for b.Loop() {
		g := Launch(b, driver, spec)
		last := g.launched
		lap := func(phase string) {
			samples[phase], last = append(samples[phase], time.Since(last)), time.Now()
		}
		lap("launch")
		fatal.If(b, g.Connect())
		lap("connect")
		g.Ask(request)
		lap("reply")
		g.Stop()
	}
	for phase, times := range samples {
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2].Seconds()*1000, phase+"-ms")
	}
}
