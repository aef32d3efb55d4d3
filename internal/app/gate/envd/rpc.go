package envd

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
)

const (
	// maxMessage is the most bytes of one request, such as a command or a piece of its input.
	maxMessage       = 4 << 20
	defaultKeepalive = 50 * time.Second
)

// jsonCodec lets plain structs be messages. SDKs send nothing but JSON.
type jsonCodec string

func (c jsonCodec) Name() string                     { return string(c) }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return api.Unmarshal(data, v) }

var rpcOptions = connect.WithHandlerOptions(
	connect.WithCodec(jsonCodec("json")), connect.WithCodec(jsonCodec("json; charset=utf-8")),
	connect.WithReadMaxBytes(maxMessage), connect.WithCompression("gzip", nil, nil),
)

// errEnded closes a stream. Over HTTP/1.1, older SDKs cannot tell why a connection was dropped.
var errEnded = errors.New("the sandbox was killed or reached its end of life, or was paused")

type empty struct{}

func (s *server) addRPC(path string, h http.Handler) {
	s.routes[path] = func(w http.ResponseWriter, r *http.Request) error {
		if !strings.Contains(strings.ToLower(r.Header.Get("Content-Type")), "json") {
			return api.NotServed("calls in any encoding but JSON")
		}
		h.ServeHTTP(w, r)
		return nil
	}
}

// oneMessage is for the calls whose whole request is sent at once.
func oneMessage(h http.Handler) http.Handler {
	return http.MaxBytesHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = api.Stream(w, r)
		h.ServeHTTP(w, r)
	}), 2*maxMessage)
}

func unary[In, Out any](s *server, path string, do func(context.Context, *visit, *In) (Out, error)) {
	s.addRPC(path, oneMessage(connect.NewUnaryHandlerSimple(path, func(ctx context.Context, in *In) (*Out, error) {
		out, err := do(ctx, visitOf(ctx), in)
		return &out, rpcError(ctx, err)
	}, rpcOptions)))
}

// streaming adds a call that answers with events, and between them with keepalive.
func streaming[In, Out any](s *server, path string, keepalive Out, do func(context.Context, *visit, *In, func(Out) error) error) {
	s.addRPC(path, oneMessage(connect.NewServerStreamHandler(path, func(ctx context.Context, in *connect.Request[In], stream *connect.ServerStream[Out]) error {
		out := &events[Out]{stream: stream, keepalive: keepalive, interval: defaultKeepalive}
		if n, err := strconv.ParseUint(in.Header().Get("Keepalive-Ping-Interval"), 10, 16); err == nil && n > 0 {
			out.interval = time.Duration(n) * time.Second
		}
		err := do(ctx, visitOf(ctx), in.Msg, out.send)
		if began := out.close(); began && gone(err) {
			return connect.NewError(connect.CodeUnavailable, errEnded)
		}
		return rpcError(ctx, err)
	}, rpcOptions)))
}

// events sends from any goroutine until it is closed.
type events[Out any] struct {
	stream    *connect.ServerStream[Out]
	keepalive Out
	interval  time.Duration

	mu     sync.Mutex
	idle   *time.Timer // nil before the first event, which SDKs expect to be the start
	closed bool
}

func (e *events[Out]) send(event Out) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return context.Canceled
	case e.idle == nil:
		e.idle = time.AfterFunc(e.interval, func() { _ = e.send(e.keepalive) }) // the next event fails too
	default:
		e.idle.Reset(e.interval)
	}
	return e.stream.Send(&event)
}

func (e *events[Out]) close() (began bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed = true; e.idle != nil {
		e.idle.Stop()
	}
	return e.idle != nil
}
