// Package control serves the calls of E2B's API that take a key: those that make,
// find, save and end sandboxes.
package control

import (
	"net/http"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

type server struct {
	service *service.Service
	domain  string
}

// call is a request from a tenant. id is that of the sandbox in its path, if any.
type call struct {
	*http.Request
	w      http.ResponseWriter
	tenant *tenant.Tenant
	id     string
}

// Mount adds the routes. Guests' ports are named below domain.
func Mount(router *api.Router, sandboxes *service.Service, domain string) {
	s := &server{sandboxes, domain}
	MountLists(router, sandboxes.List)
	for pattern, handle := range map[string]func(call) error{
		"POST /sandboxes":                      s.create,
		"POST /v2/sandboxes":                   s.create,
		"GET /sandboxes/metrics":               s.latestMetrics,
		"GET /sandboxes/{sandbox}":             s.describe,
		"DELETE /sandboxes/{sandbox}":          s.kill,
		"POST /sandboxes/{sandbox}/connect":    s.connect,
		"POST /v2/sandboxes/{sandbox}/connect": s.connect,
		"POST /sandboxes/{sandbox}/resume":     s.resume,
		"POST /sandboxes/{sandbox}/timeout":    s.setTimeout,
		"POST /sandboxes/{sandbox}/refreshes":  s.refresh,
		"POST /sandboxes/{sandbox}/pause":      s.pause,
		"POST /sandboxes/{sandbox}/fork":       s.fork,
		"PUT /sandboxes/{sandbox}/network":     s.setNetwork,
		"GET /sandboxes/{sandbox}/metrics":     s.metrics,
		"POST /sandboxes/{sandbox}/snapshots":  s.snapshot,
		"GET /snapshots":                       s.listSnapshots,
		"DELETE /templates/{template}":         s.removeTemplate,
	} {
		router.Keyed(pattern, func(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
			c := call{r, w, t, r.PathValue("sandbox")}
			if record, err := sandboxes.Lookup(c.id); err == nil {
				api.Note(r.Context(), "sandbox", record.NodeID)
			}
			return handle(c)
		})
	}
}

func (c call) decode(v any) error { return api.Decode(c.w, c.Request, v) }

func (c call) reply(status int, v any) error { return api.Reply(c.w, status, v) }

// done answers a call that has no result.
func (c call) done(err error) error {
	if err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

func invalidf(format string, args ...any) error {
	return api.Errorf(http.StatusBadRequest, format, args...)
}

// seconds is a timeout in a request. It is too narrow to overflow a Duration.
type seconds int32

const (
	defaultTimeout seconds = 300
	// briefTimeout is the default of forks, and of the older calls.
	briefTimeout seconds = 15
)

func (s seconds) duration() time.Duration { return time.Duration(s) * time.Second }
