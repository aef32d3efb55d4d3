package fleet

import (
	"context"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/control"
	"github.com/sbxkit/sbxkit/internal/app/gate/envd"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

const (
	// maxTries is how many nodes one call is sent to.
	maxTries = 8
	// maxFaults is how many of those may fail to start a sandbox, for which the template may be to blame.
	maxFaults = 2
	// guessRate is how many times a second callers may make a Front look beyond its views
	// for something that may not exist, and searchRate how often it asks every node.
	guessRate, searchRate = 50, 80
	// Callers are grouped by address, and each group has a quarter of searchRate.
	callerGroups  = 256
	sweepInterval = time.Minute
)

// Front passes calls to nodes. It holds nothing that another Front lacks.
type Front struct {
	members   *cluster.Members
	moved     *cluster.Table[cluster.Moved]
	catalog   *catalog
	keys      tenant.Keys
	transport *http.Transport
	tallies   sync.Map // a *tally by its tenant's ID
	guesses   *rate.Limiter
	searches  *rate.Limiter
	callers   [callerGroups]*rate.Limiter
	log       *slog.Logger
}

// OpenFront returns once its views are filled, and keeps them so until ctx ends.
func OpenFront(ctx context.Context, c *cluster.Cluster, keys tenant.Keys, secrets string) (_ *Front, err error) {
	f := &Front{keys: keys, guesses: rate.NewLimiter(guessRate, 2*guessRate), searches: rate.NewLimiter(searchRate, 2*searchRate), log: c.Log}
	for i := range f.callers {
		f.callers[i] = rate.NewLimiter(searchRate/4, searchRate/2)
	}
	if f.transport, err = newTransport(secrets); err != nil {
		return nil, err
	}
	if f.members, err = cluster.WatchMembers(ctx, c); err != nil {
		return nil, err
	}
	if f.moved, err = cluster.Watch(ctx, c.Moved); err != nil {
		return nil, err
	}
	f.catalog, err = watchCatalog(ctx, c)
	return f, err
}

// Members returns its view of the nodes.
func (f *Front) Members() *cluster.Members { return f.members }

// route finds the node that answers a tenant's call.
type route func(c *call, r *http.Request, t *tenant.Tenant) answer

// Mount adds the routes of a gateway. Nodes check every key and token again.
func (f *Front) Mount(router *api.Router) {
	control.MountLists(router, f.list)
	router.Keyed("GET /sandboxes/metrics", f.latestMetrics)
	named := func(c *call, r *http.Request, _ *tenant.Tenant) answer { return c.toSandbox(r.PathValue("sandbox")) }
	for pattern, to := range map[string]route{
		"POST /sandboxes":                     (*call).create,
		"POST /v2/sandboxes":                  (*call).create,
		"GET /sandboxes/{sandbox}":            named,
		"DELETE /sandboxes/{sandbox}":         named,
		"/sandboxes/{sandbox}/{action}":       named,
		"/v2/sandboxes/{sandbox}/{action}":    named,
		"GET /snapshots":                      (*call).templates,
		"/templates/":                         (*call).templates,
		"POST /v3/templates":                  (*call).templates,
		"/templates/{name}/builds/{build}/":   (*call).build,
		"/v2/templates/{name}/builds/{build}": (*call).build,
		"/mcp":                                (*call).session,
	} {
		router.Keyed(pattern, func(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
			c, err := f.newCall(w, r, maxKeyed)
			if err != nil {
				return err
			}
			return c.relay(w, r, func() answer { return to(c, r, t) })
		})
	}
	router.Open("PUT /uploads/{tenant}/{hash}", f.keyless(func(c *call, r *http.Request) answer { return c.toHome(r.PathValue("tenant"), relayed{}) }))
	router.Divert(func(r *http.Request) (string, api.Handler) {
		if id, _ := envd.Addressee(r); id != "" {
			return "sandbox", f.keyless(func(c *call, _ *http.Request) answer { return c.toSandbox(id) })
		} else if envd.IsSigned(r) {
			return "signed /files", f.keyless((*call).signed)
		}
		return "", nil
	})
}

func (f *Front) keyless(to func(*call, *http.Request) answer) api.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		c, err := f.newCall(w, r, maxKeyless)
		if err != nil {
			return err
		}
		return c.relay(w, r, func() answer { return to(c, r) })
	}
}

// Run ends the stored sandboxes whose time is up or whose key was removed, until ctx ends.
func (f *Front) Run(ctx context.Context) {
	defer f.transport.CloseIdleConnections()
	for pace.Sleep(ctx, sweepInterval) == nil {
		if err := f.sweep(ctx); err != nil && ctx.Err() == nil {
			f.log.Warn("ending stored sandboxes", "error", err)
		}
	}
}
