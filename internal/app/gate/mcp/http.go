package mcp

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

const (
	sessionHeader = "Mcp-Session-Id"
	maxSessions   = 256
	maxRequest    = 4 << 20
)

// HTTP serves MCP to a gateway's tenants.
type HTTP struct {
	Config
	// Lost is how long a client that kept a stream open may be without one, and
	// Idle how long any other may be silent. Then it has gone.
	Lost, Idle time.Duration

	mu      sync.Mutex
	tenants map[string]*endpoint
}

// endpoint has one tenant's sessions, so another's id means nothing to it.
type endpoint struct {
	*server
	handler http.Handler
	latest  atomic.Pointer[tenant.Tenant]

	// These belong to HTTP.mu.
	clients map[string]*presence
	opening int
}

// presence tells a client that has gone from one that is thinking.
type presence struct {
	client   *sdk.ServerSession
	requests int
	streamed bool
	timer    *time.Timer
}

func (h *HTTP) endpoint(t *tenant.Tenant) *endpoint {
	h.mu.Lock()
	defer h.mu.Unlock()
	e := h.tenants[t.ID]
	if e == nil {
		e = &endpoint{clients: map[string]*presence{}}
		e.server = newServer(h.Config, e.latest.Load)
		// A page that rebinds a name to this address has no key. A proxy in front sends its own Host.
		e.handler = sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return e.sdk }, &sdk.StreamableHTTPOptions{DisableLocalhostProtection: true})
		if h.tenants == nil {
			h.tenants = map[string]*endpoint{}
		}
		h.tenants[t.ID] = e
	}
	e.latest.Store(t)
	return e
}

// Serve is an api.KeyedHandler.
func (h *HTTP) Serve(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	if r.ContentLength > maxRequest {
		return &http.MaxBytesError{Limit: maxRequest}
	}
	lift := api.ReadWithin(w, api.BodyTimeout)
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
	if lift(); err != nil {
		return api.BodyError(err)
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	noteCall(r.Context(), body)
	e, id := h.endpoint(t), r.Header.Get(sessionHeader)
	if id == "" {
		return h.open(e, w, r)
	}
	if p := h.arrive(e, id, r.Method == http.MethodGet); p != nil {
		defer h.leave(e, id, p)
		if r.Method == http.MethodDelete { // the SDK would wait for its commands
			e.session(p.client).end()
			defer h.dismiss(e, id, p)
		}
	}
	e.handler.ServeHTTP(w, r)
	return nil
}

// noteCall names the method and the tool in the audit log, and none of their arguments.
func noteCall(ctx context.Context, body []byte) {
	var call struct {
		Method string
		Params struct{ Name string }
	}
	if api.Unmarshal(body, &call) == nil {
		api.Note(ctx, "mcp", cmp.Or(call.Params.Name, call.Method))
	}
}

// open serves a request that may begin a session.
func (h *HTTP) open(e *endpoint, w http.ResponseWriter, r *http.Request) error {
	h.mu.Lock()
	full := len(e.clients)+e.opening >= maxSessions
	e.opening++
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		e.opening--
	}()
	if full {
		return tenant.OverLimit("this key has %d MCP sessions, which is the limit: close some", maxSessions)
	}
	// The session is known before the client can learn its id.
	e.handler.ServeHTTP(&announcing{ResponseWriter: w, announce: sync.OnceFunc(func() {
		id := w.Header().Get(sessionHeader)
		for client := range e.sdk.Sessions() {
			if client.ID() == id && id != "" {
				e.session(client).template = cmp.Or(r.URL.Query().Get("template"), h.Template)
				p := &presence{client: client, requests: 1}
				h.mu.Lock()
				e.clients[id] = p
				h.mu.Unlock()
				h.leave(e, id, p)
			}
		}
	})}, r)
	return nil
}

func (h *HTTP) arrive(e *endpoint, id string, stream bool) *presence {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := e.clients[id]
	if p != nil {
		if p.timer != nil {
			p.timer.Stop()
		}
		p.requests, p.streamed = p.requests+1, p.streamed || stream
	}
	return p
}

func (h *HTTP) leave(e *endpoint, id string, p *presence) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.requests--; p.requests == 0 && e.clients[id] == p {
		patience := h.Idle
		if p.streamed {
			patience = h.Lost
		}
		p.timer = time.AfterFunc(patience, func() { h.dismiss(e, id, p) })
	}
}

func (h *HTTP) dismiss(e *endpoint, id string, p *presence) {
	h.mu.Lock()
	delete(e.clients, id)
	h.mu.Unlock()
	e.session(p.client).end()
	_ = p.client.Close() // it may be closed already
}

// announcing calls announce before an answer begins.
type announcing struct {
	http.ResponseWriter
	announce func()
}

func (a *announcing) Write(p []byte) (int, error) {
	a.announce()
	return a.ResponseWriter.Write(p)
}

func (a *announcing) Flush() {
	a.announce()
	_ = http.NewResponseController(a.ResponseWriter).Flush() // the next write fails too
}
