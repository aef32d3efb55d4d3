package testserver

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// ProxyOptions adjust a proxy. With none, it only counts.
type ProxyOptions struct {
	// Latency is added to each request.
	Latency time.Duration
	// BitsPerSecond caps each direction, over all requests together.
	BitsPerSecond int64
	// Faults picks each request's fault. It is called concurrently.
	Faults func(*http.Request) Fault
}

// Shaped is a store in the same region: 20 ms away, at 1 Gbit/s.
func Shaped() ProxyOptions { return ProxyOptions{Latency: 20 * time.Millisecond, BitsPerSecond: 1e9} }

// Traffic is what a proxy has carried. Bytes are those of bodies.
type Traffic struct {
	Requests  int
	BytesUp   int64
	BytesDown int64
	// Log has "METHOD PATH" for each request, in order of arrival.
	Log []string
}

// ProxyServer stands in front of one server. Use its URL as the S3 endpoint, or
// its Host as the registry.
type ProxyServer struct {
	URL  string
	Host string // HOST:PORT

	upstream http.Handler
	latency  time.Duration
	up, down link
	faults   atomic.Pointer[func(*http.Request) Fault]
	closing  chan struct{}
	close    func()
	busy     sync.RWMutex // read-locked by each request

	mu  sync.Mutex
	log []string
}

// Proxy starts a proxy for the server at the URL upstream.
func Proxy(t testing.TB, upstream string, options ...ProxyOptions) *ProxyServer {
	opts := append(options, ProxyOptions{})[0]
	p := &ProxyServer{upstream: forwarder(t, upstream), latency: opts.Latency, closing: make(chan struct{})}
	p.close = sync.OnceFunc(func() { close(p.closing) })
	p.up.bitsPerSecond, p.down.bitsPerSecond = opts.BitsPerSecond, opts.BitsPerSecond
	p.SetFaults(opts.Faults)
	p.URL = p.listen(t, p)
	p.Host = strings.TrimPrefix(p.URL, "http://")
	return p
}

func (p *ProxyServer) listen(t testing.TB, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		p.close()
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL
}

// SetFaults replaces ProxyOptions.Faults. Nil turns them off.
func (p *ProxyServer) SetFaults(faults func(*http.Request) Fault) { p.faults.Store(&faults) }

// Traffic returns the counters, and sets them back to zero.
func (p *ProxyServer) Traffic() Traffic {
	p.mu.Lock()
	defer p.mu.Unlock()
	traffic := Traffic{Requests: len(p.log), BytesUp: p.up.carried.Swap(0), BytesDown: p.down.carried.Swap(0), Log: slices.Clone(p.log)}
	p.log = nil
	return traffic
}

// AwaitIdle returns when the requests under way have ended. One that its client gave up
// goes on for a moment, and would add its last bytes to the next count.
func (p *ProxyServer) AwaitIdle() {
	p.busy.Lock()
	defer p.busy.Unlock()
}

func (p *ProxyServer) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.pass(w, r, p.upstream) }

func (p *ProxyServer) pass(w http.ResponseWriter, r *http.Request, upstream http.Handler) {
	p.busy.RLock()
	defer p.busy.RUnlock()
	p.mu.Lock()
	p.log = append(p.log, r.Method+" "+r.URL.Path)
	p.mu.Unlock()
	time.Sleep(p.latency)
	fault := None
	if faults := *p.faults.Load(); faults != nil {
		fault = faults(r)
	}
	r.Body = &meteredBody{r.Body, &p.up}
	p.serve(&meteredWriter{w, &p.down}, r, upstream, fault)
}

// forwarder passes requests on with their Host, which signatures cover and
// registries build their URLs from.
func forwarder(t testing.TB, upstream string) http.Handler {
	target, err := url.Parse(upstream)
	fatal.If(t, err)
	transport := &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	t.Cleanup(transport.CloseIdleConnections)
	return &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = target.Scheme, target.Host },
		Transport: transport,
		ModifyResponse: func(resp *http.Response) error {
			if resp.StatusCode == http.StatusRequestedRangeNotSatisfiable { // docker-registry gives it the blob's length
				resp.Body.Close()
				resp.Body = http.NoBody
				resp.Header.Del("Content-Length")
			}
			return nil
		},
		ErrorLog: log.New(io.Discard, "", 0),
	}
}

// link is one direction of the network.
type link struct {
	bitsPerSecond int64
	carried       atomic.Int64

	mu     sync.Mutex
	freeAt time.Time
}

// carry returns when n bytes would have crossed.
func (l *link) carry(n int) {
	l.carried.Add(int64(n))
	if l.bitsPerSecond == 0 {
		return
	}
	// Sleeps run long. Letting the link catch up by this much keeps the rate true.
	const slack = 2 * time.Millisecond
	l.mu.Lock()
	if earliest := time.Now().Add(-slack); l.freeAt.Before(earliest) {
		l.freeAt = earliest
	}
	l.freeAt = l.freeAt.Add(time.Duration(int64(n) * 8 * int64(time.Second) / l.bitsPerSecond))
	wait := time.Until(l.freeAt)
	l.mu.Unlock()
	time.Sleep(wait)
}

type meteredBody struct {
	io.ReadCloser
	link *link
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.link.carry(n)
	return n, err
}

type meteredWriter struct {
	http.ResponseWriter
	link *link
}

func (w *meteredWriter) Write(p []byte) (int, error) {
	w.link.carry(len(p))
	return w.ResponseWriter.Write(p)
}

func (w *meteredWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
