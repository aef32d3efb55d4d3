package api

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// writeTimeout is how long a caller may leave an answer unread.
	writeTimeout = 5 * time.Minute
	// skipTimeout is how long an answer waits for a body that nobody wants.
	skipTimeout = 2 * time.Second
)

// call is one request: its answer, and its line in the audit log.
type call struct {
	http.ResponseWriter
	control           *http.ResponseController
	id, route, tenant string
	began             time.Time
	status            int
	written           int64
	release           func()
	unread            atomic.Bool

	mu    sync.Mutex
	notes []slog.Attr
}

type callKey struct{}

func newCall(w http.ResponseWriter, r *http.Request) (*call, *http.Request) {
	c := &call{ResponseWriter: w, control: http.NewResponseController(w), id: rand.Text()[:12], began: time.Now()}
	r = r.WithContext(context.WithValue(r.Context(), callKey{}, c))
	if r.ContentLength != 0 {
		c.unread.Store(true)
		r.Body = body{r.Body, c}
	}
	return c, r
}

// body notes its end.
type body struct {
	io.ReadCloser
	call *call
}

func (b body) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.call.unread.Store(false)
	}
	return n, err
}

func callOf(ctx context.Context) *call {
	if c, ok := ctx.Value(callKey{}).(*call); ok {
		return c
	}
	return &call{}
}

// Note adds a field to the audit line of the request that ctx belongs to. It must be no secret.
func Note(ctx context.Context, key, value string) { callOf(ctx).note(key, value) }

func (c *call) note(key, value string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.notes = slices.DeleteFunc(c.notes, func(old slog.Attr) bool { return old.Key == key })
	c.notes = append(c.notes, slog.String(key, fmt.Sprintf("%.2000s", value)))
}

func (c *call) WriteHeader(status int) {
	if c.status == 0 && status >= http.StatusOK {
		c.status = status
	}
	c.ResponseWriter.WriteHeader(status)
}

// bounded gives one write a deadline. Between writes there is none, since a stream may be quiet.
func (c *call) bounded() (lift func()) {
	c.status = cmp.Or(c.status, http.StatusOK)
	_ = c.control.SetWriteDeadline(time.Now().Add(writeTimeout))
	return func() { _ = c.control.SetWriteDeadline(time.Time{}) }
}

func (c *call) Write(p []byte) (int, error) {
	defer c.bounded()()
	n, err := c.ResponseWriter.Write(p)
	c.written += int64(n)
	return n, err
}

func (c *call) Flush() {
	defer c.bounded()()
	_ = c.control.Flush() // the next write fails too
}

func (c *call) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	c.status = http.StatusSwitchingProtocols
	return c.control.Hijack()
}

func (c *call) Unwrap() http.ResponseWriter { return c.ResponseWriter }

// finish logs the route and not the URL, whose path or query may be a credential.
func (rt *Router) finish(c *call, r *http.Request) {
	if c.release != nil {
		c.release()
	}
	if c.status != http.StatusSwitchingProtocols {
		// The server has yet to skip what is left of a short body, and to send the answer's end.
		if c.unread.Load() {
			ReadWithin(c, skipTimeout)
		}
		_ = c.control.SetWriteDeadline(time.Now().Add(BodyTimeout))
	}
	took, status := time.Since(c.began), cmp.Or(c.status, http.StatusOK)
	rt.requests.WithLabelValues(c.tenant, c.route, strconv.Itoa(status)).Inc()
	rt.durations.WithLabelValues(c.route).Observe(took.Seconds())
	c.mu.Lock()
	defer c.mu.Unlock()
	rt.audit.LogAttrs(context.Background(), slog.LevelInfo, "call", append([]slog.Attr{
		slog.String("request", c.id), slog.String("tenant", c.tenant), slog.String("from", r.RemoteAddr),
		slog.String("method", fmt.Sprintf("%.20s", r.Method)), slog.String("route", c.route), slog.Int("status", status),
		slog.Int64("bytes", c.written), slog.Float64("ms", float64(took.Microseconds())/1000),
	}, c.notes...)...)
}
