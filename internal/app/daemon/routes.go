package daemon

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
)

// maxMessage bounds one JSON value from a client.
const maxMessage = 4 << 20

//go:embed openapi.yaml
var openAPI []byte

// A handler that returns an error must not have written anything.
type handler func(http.ResponseWriter, *http.Request) error

type route struct {
	pattern string
	handle  handler
}

// statusRoutes change nothing, so they may be served beyond the owner's socket.
func (d *daemon) statusRoutes() []route {
	return []route{
		{"GET /healthz", d.health},
		{"GET /readyz", d.readiness},
		{"GET /metrics", d.metrics},
	}
}

func (d *daemon) routes() []route {
	return append(d.statusRoutes(), []route{
		{"GET /openapi.yaml", describeAPI},
		{"GET /v1/pools", d.listPools},
		{"GET /v1/room", d.room},
		{"POST /v1/refresh", d.refresh},
		{"GET /v1/sandboxes", d.list},
		{"POST /v1/sandboxes", d.claim},
		{"GET /v1/sandboxes/{id}", d.with(inspect)},
		{"DELETE /v1/sandboxes/{id}", d.with(stop)},
		{"PATCH /v1/sandboxes/{id}", d.with(update)},
		{"GET /v1/sandboxes/{id}/stats", d.with(stats)},
		{"POST /v1/sandboxes/{id}/snapshot", d.with(saveBy((*host.Sandbox).Snapshot))},
		{"POST /v1/sandboxes/{id}/pause", d.with(saveBy((*host.Sandbox).Pause))},
		{"POST /v1/sandboxes/{id}/fork", d.with(fork)},
		{"POST /v1/sandboxes/{id}/resume", d.with(d.resume)},
		{"POST /v1/resume", d.resumeStored},
		{"PUT /v1/sandboxes/{id}/ttl", d.with(setTTL)},
		{"POST /v1/sandboxes/{id}/exec", d.with(execute)},
		{"GET /v1/sandboxes/{id}/file", d.with(readFile)},
		{"PUT /v1/sandboxes/{id}/file", d.with(writeFile)},
		{"DELETE /v1/sandboxes/{id}/file", d.with(removePath)},
		{"GET /v1/sandboxes/{id}/content", d.with(readContent)},
		{"PUT /v1/sandboxes/{id}/content", d.with(writeInPlace)},
		{"GET /v1/sandboxes/{id}/stat", d.with(statPath)},
		{"GET /v1/sandboxes/{id}/dir", d.with(listDir)},
		{"POST /v1/sandboxes/{id}/dir", d.with(makeDir)},
		{"POST /v1/sandboxes/{id}/move", d.with(movePath)},
		{"POST /v1/sandboxes/{id}/watch", d.with(watchDir)},
		{"GET /v1/sandboxes/{id}/processes", d.with(listProcesses)},
		{"POST /v1/sandboxes/{id}/processes", d.with(spawn)},
		{"POST /v1/sandboxes/{id}/processes/{pid}", d.with(controlProcess)},
		{"POST /v1/sandboxes/{id}/processes/{pid}/attach", d.with(attach)},
		{"GET /v1/sandboxes/{id}/usage", d.with(usage)},
		{"GET /v1/sandboxes/{id}/archive", d.with(copyOut)},
		{"PUT /v1/sandboxes/{id}/archive", d.with(copyIn)},
		{"GET /v1/sandboxes/{id}/changes", d.with(listChanges)},
		{"GET /v1/sandboxes/{id}/changes/archive", d.with(exportChanges)},
		{"POST /v1/sandboxes/{id}/ports", d.with(forward)},
		{"GET /v1/sandboxes/{id}/ports/{port}", d.with(tunnel)},
	}...)
}

func newHandler(routes []route) http.Handler {
	mux := http.NewServeMux()
	for _, route := range routes {
		mux.HandleFunc(route.pattern, func(w http.ResponseWriter, r *http.Request) {
			if err := route.handle(w, r); err != nil {
				body, status := httpapi.NewError(err)
				if status == http.StatusTooManyRequests {
					w.Header().Set("Retry-After", "1")
				}
				_ = respond(w, status, body)
			}
		})
	}
	return mux
}

// with finds the sandbox of a request. Unlike people, programs must give the whole id, or the name.
func (d *daemon) with(handle func(http.ResponseWriter, *http.Request, *host.Sandbox) error) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		id := r.PathValue("id")
		s, err := d.Host.Sandbox(id)
		if errors.Is(err, host.ErrNoSandbox) || errors.Is(err, state.ErrAmbiguous) || err == nil && s.ID() != id && !strings.EqualFold(s.Info().Name, id) {
			return fmt.Errorf("%w %q", host.ErrNoSandbox, id)
		} else if err != nil {
			return fmt.Errorf("looking for sandbox %q: %s", id, err.Error()) // not wrapped: it is the daemon's fault, of whatever kind
		}
		return handle(w, r, s)
	}
}

func describeAPI(w http.ResponseWriter, _ *http.Request) error {
	return respondWith(w, http.StatusOK, "application/yaml", openAPI)
}

func respond(w http.ResponseWriter, status int, value any) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return respondWith(w, status, "application/json", append(body, '\n'))
}

func respondWith(w http.ResponseWriter, status int, mediaType string, body []byte) error {
	w.Header().Set("Content-Type", mediaType)
	w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	w.WriteHeader(status)
	_, _ = w.Write(body) // a client that has gone needs no answer
	return nil
}

// done answers a request that has no result.
func done(w http.ResponseWriter, err error) error {
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", host.ErrInvalidOption, fmt.Errorf(format, args...))
}

// messages reads the JSON values of a request. An unknown field is an error,
// since a misspelt limit must not pass for no limit.
type messages struct {
	limit   io.LimitedReader
	decoder *json.Decoder
}

func newMessages(body io.Reader) *messages {
	m := &messages{limit: io.LimitedReader{R: textfile.NewReader(body)}}
	m.decoder = json.NewDecoder(&m.limit)
	m.decoder.DisallowUnknownFields()
	return m
}

// next returns a bare io.EOF after the last value.
func (m *messages) next(value any) error {
	m.limit.N = maxMessage
	switch err := m.decoder.Decode(value); {
	case err != nil && m.limit.N == 0:
		return invalidf("a message is larger than %d bytes", maxMessage)
	case err != nil && !errors.Is(err, io.EOF):
		return invalidf("reading the request: %w", err)
	default:
		return err
	}
}

func (m *messages) first(value any) error {
	err := m.next(value)
	if errors.Is(err, io.EOF) {
		return invalidf("the request needs a JSON body")
	}
	return err
}

// decode reads a request that holds one value.
func decode(r *http.Request, value any) error {
	m := newMessages(r.Body)
	if err := m.first(value); err != nil {
		return err
	}
	if !errors.Is(m.next(new(any)), io.EOF) {
		return invalidf("the request has more after its JSON value")
	}
	return nil
}
