package testserver

import (
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"
)

// Benchmarks rest on this: parallel requests share one link, and all is counted.
func TestProxyShapesAndCounts(t *testing.T) {
	const size, clients = 1_000_000, 4
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, size))
	}))
	defer upstream.Close()
	proxy := Proxy(t, upstream.URL, ProxyOptions{Latency: 50 * time.Millisecond, BitsPerSecond: 160e6})
	began := time.Now()
	var requests sync.WaitGroup
	for range clients {
		requests.Go(func() {
			resp, err := http.Get(proxy.URL)
			if err != nil {
				t.Error(err)
				return
			}
			defer resp.Body.Close()
			if n, err := io.Copy(io.Discard, resp.Body); n != size {
				t.Errorf("got %d bytes: %v", n, err)
			}
		})
	}
	requests.Wait()
	if took := time.Since(began); took < 245*time.Millisecond {
		t.Errorf("50 ms away and 200 ms of bytes took %v", took)
	}
	if got := proxy.Traffic(); got.Requests != clients || got.BytesDown != clients*size {
		t.Errorf("counted %+v", got)
	}
}
