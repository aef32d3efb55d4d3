package fleet

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"sync/atomic"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

const (
	dialTimeout = 3 * time.Second
	// maxKeyless is the longest body that is kept in memory for a caller that has shown
	// no key, and maxKeyed the longest that any route with a key takes.
	maxKeyless = 64 << 10
	maxKeyed   = 4 << 20
)

// errUnsent marks a request that no node has seen.
var errUnsent = errors.New("no connection")

func newTransport(secrets string) (*http.Transport, error) {
	_, _, err := identity(secrets)
	return &http.Transport{
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			pair, roots, err := identity(secrets)
			if err != nil {
				return nil, errors.Join(errUnsent, err)
			}
			// The probes end a call to a machine that has gone without a word.
			alive := net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 3}
			dialer := tls.Dialer{
				NetDialer: &net.Dialer{Timeout: dialTimeout, KeepAliveConfig: alive},
				Config:    &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{pair}, RootCAs: roots, ServerName: cluster.NodeName},
			}
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, errors.Join(errUnsent, err)
			}
			return conn, nil
		},
		// A node closes idle connections later than this. It asks for a long body only when it has the sandbox.
		IdleConnTimeout: time.Minute, ExpectContinueTimeout: time.Hour,
		MaxIdleConns: 4096, MaxIdleConnsPerHost: 64, DisableCompression: true, ReadBufferSize: 32 << 10, WriteBufferSize: 32 << 10,
	}, err
}

// call is a caller's request on its way to a node. It can be sent again until a node
// has begun to read a body that was too long to keep.
type call struct {
	*Front
	from relayed
	out  *http.Request
	// body is the whole of it, unless there is a stream.
	body   []byte
	stream *stream
}

// answer is what came of one try.
type answer struct {
	response *http.Response
	outcome  string
	err      error
}

func (a answer) drop() {
	if a.response != nil {
		a.response.Body.Close()
	}
}

// newCall reads a body of up to limit bytes.
func (f *Front) newCall(w http.ResponseWriter, r *http.Request, limit int64) (c *call, err error) {
	c = &call{Front: f, from: relayed{From: r.RemoteAddr, TLS: r.TLS != nil}}
	switch {
	case limit == maxKeyless && (r.ContentLength < 0 || r.ContentLength > limit):
		c.stream = &stream{from: r.Body}
	case r.ContentLength > limit:
		return nil, &http.MaxBytesError{Limit: limit}
	case r.ContentLength != 0:
		defer api.ReadWithin(w, api.BodyTimeout)()
		c.body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	}
	return c, api.BodyError(err)
}

// relay answers the caller with what route gets from a node.
func (c *call) relay(w http.ResponseWriter, r *http.Request, route func() answer) (err error) {
	proxy := httputil.ReverseProxy{
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelWarn),
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.RawQuery, p.Out.Header["X-Forwarded-Proto"] = "https", r.URL.RawQuery, r.Header["X-Forwarded-Proto"]
		},
		Transport: roundTripper(func(out *http.Request) (*http.Response, error) {
			c.out = out
			a := route()
			return a.response, a.err
		}),
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) { err = failure },
	}
	proxy.ServeHTTP(unasked{w}, r)
	if _, explained := errors.AsType[*api.Error](err); err == nil || explained || r.Context().Err() != nil {
		return err
	}
	api.Note(r.Context(), "error", err.Error())
	// An SDK must not repeat what may have been done.
	return &api.Error{Code: http.StatusServiceUnavailable, Message: "the node that serves this call does not answer", Retry: errors.Is(err, errUnsent)}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (do roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return do(r) }

// unasked keeps a node's request for the body from a caller, some of which fail on one.
type unasked struct{ http.ResponseWriter }

func (w unasked) WriteHeader(status int) {
	if status != http.StatusContinue {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w unasked) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (c *call) send(to *cluster.Member, what relayed) answer {
	ctx := c.out.Context()
	out := c.out.Clone(ctx)
	what.From, what.TLS = c.from.From, c.from.TLS
	header, _ := json.Marshal(what) // texts always encode
	out.URL.Host = to.Address
	out.Header.Set(relayHeader, string(header))
	out.Header.Del("Expect")
	switch {
	case c.stream != nil:
		out.Header.Set("Expect", "100-continue")
		out.Body = c.stream
	case len(c.body) > 0:
		out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(c.body)), nil }
		out.ContentLength, out.TransferEncoding, out.Body = int64(len(c.body)), nil, io.NopCloser(bytes.NewReader(c.body))
	default:
		out.ContentLength, out.TransferEncoding, out.Body = 0, nil, nil
	}
	api.Note(ctx, "node", to.Name)
	response, err := c.transport.RoundTrip(out) //nolint:bodyclose // the proxy or drop does
	if err != nil {
		if errors.Is(err, errUnsent) && ctx.Err() == nil {
			c.members.Suspect(to.Name)
		}
		return answer{err: err}
	}
	outcome := response.Header.Get(outcomeHeader)
	if response.Header.Del(outcomeHeader); outcome == declined && response.StatusCode == http.StatusTooManyRequests {
		c.members.Suspect(to.Name)
	}
	return answer{response: response, outcome: outcome}
}

// rewind reports whether the request can be sent again.
func (c *call) rewind() bool {
	if c.stream != nil {
		if !c.stream.state.CompareAndSwap(unread, withdrawn) {
			return false
		}
		c.stream = &stream{from: c.stream.from}
	}
	return c.out.Context().Err() == nil
}

// stream lends a body to one try.
type stream struct {
	from  io.Reader
	state atomic.Int32
}

const (
	unread = iota
	begun
	withdrawn
)

func (s *stream) Read(p []byte) (int, error) {
	if s.state.CompareAndSwap(unread, begun); s.state.Load() == withdrawn {
		return 0, io.ErrClosedPipe
	}
	return s.from.Read(p)
}

func (s *stream) Close() error { return nil }
