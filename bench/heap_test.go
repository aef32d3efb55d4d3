package bench

import (
	"runtime"
	"runtime/metrics"
	"time"
)

// peakHeap returns the most heap, garbage included, that this process has while do runs.
func peakHeap(do func()) int64 {
	runtime.GC()
	done, peak := make(chan struct{}), make(chan uint64)
	go func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/unused:bytes"}}
		var most uint64
		for tick := time.Tick(5 * time.Millisecond); ; {
			metrics.Read(sample)
			most = max(most, sample[0].Value.Uint64()+sample[1].Value.Uint64())
			select {
			case <-tick:
			case <-done:
				peak <- most
				return
			}
		}
	}()
	do()
	close(done)
	return int64(<-peak)
}
