// Package api is what every route of the gateway shares: keys, rates, errors in
// E2B's form, the audit log and metrics.
package api

import (
	"cmp"
	"errors"
	"log/slog"
	"net/http"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

// Handler answers a request, unless it returns an error before it has written.
type Handler func(w http.ResponseWriter, r *http.Request) error

// KeyedHandler is a Handler whose caller has shown a key.
type KeyedHandler func(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error

// Router is the gateway's one handler. Its routes are added before it serves.
type Router struct {
	keys      tenant.Keys
	audit     *slog.Logger
	mux       *http.ServeMux
	divert    func(*http.Request) (route string, _ Handler)
	admission admission
	requests  *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

// NewRouter returns a router that answers 501 to all but the routes added to it.
func NewRouter(keys tenant.Keys, audit *slog.Logger, metrics prometheus.Registerer) *Router {
	rt := &Router{
		keys: keys, audit: audit, mux: http.NewServeMux(),
		divert: func(*http.Request) (string, Handler) { return "", nil },
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sbxgate_requests_total", Help: "Requests that were answered.",
		}, []string{"tenant", "route", "status"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "sbxgate_request_seconds", Help: "Time to the end of an answer.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"route"}),
	}
	metrics.MustRegister(rt.requests, rt.durations)
	rt.Keyed("/", func(_ http.ResponseWriter, r *http.Request, _ *tenant.Tenant) error {
		return NotServed(r.Method + " " + r.URL.EscapedPath())
	})
	return rt
}

// Keyed adds a route, with a pattern of http.ServeMux, that needs a key: in
// X-API-Key, or as a bearer token. The request counts against the key's rate.
func (rt *Router) Keyed(pattern string, h KeyedHandler) {
	rt.Open(pattern, func(w http.ResponseWriter, r *http.Request) error {
		scheme, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") {
			bearer = ""
		}
		t, err := rt.keys.Authenticate(strings.TrimSpace(cmp.Or(r.Header.Get("X-API-Key"), bearer)))
		if errors.Is(err, tenant.ErrUnknown) {
			return Errorf(http.StatusUnauthorized, "the API key is missing or not known: set E2B_API_KEY to one from `sbxgate key add`")
		} else if err != nil {
			return err
		}
		if err := rt.admit(r, t, t.ID); err != nil {
			return err
		}
		return h(w, r, t)
	})
}

// Open adds a route that takes no key. Its handler checks a token of its own, and calls Admit.
func (rt *Router) Open(pattern string, h Handler) {
	rt.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) { handle(w, r, pattern, h) })
}

// Divert lets choose take requests, by their headers, before any path is looked at.
// It returns a nil Handler for the others.
func (rt *Router) Divert(choose func(*http.Request) (route string, _ Handler)) { rt.divert = choose }

// Admit counts a request on an open route against the tenant that has this ID.
// If its key was removed, the error is tenant.ErrUnknown.
func (rt *Router) Admit(r *http.Request, id string) (*tenant.Tenant, error) {
	return rt.admitByID(r, id, id)
}

// AdmitVisitor is Admit for those to whom a tenant gave a URL. They have an allowance
// of the same size, so that they cannot use up the tenant's own.
func (rt *Router) AdmitVisitor(r *http.Request, id string) (*tenant.Tenant, error) {
	return rt.admitByID(r, id, id+"/visitors")
}

func (rt *Router) admitByID(r *http.Request, id, account string) (*tenant.Tenant, error) {
	t, err := rt.keys.Find(id)
	if err != nil {
		return nil, err
	}
	return t, rt.admit(r, t, account)
}

func (rt *Router) admit(r *http.Request, t *tenant.Tenant, account string) (err error) {
	call := callOf(r.Context())
	call.tenant = t.Name
	call.release, err = rt.admission.admit(account, t.Limits.Rate)
	return err
}

func (rt *Router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	call, r := newCall(w, r)
	defer rt.finish(call, r)
	if route, h := rt.divert(r); h != nil {
		handle(call, r, route, h)
	} else {
		rt.mux.ServeHTTP(call, r)
	}
}

func handle(w http.ResponseWriter, r *http.Request, route string, h Handler) {
	call := callOf(r.Context())
	call.route = route
	err := h(w, r)
	switch {
	case err == nil:
	case call.status == 0:
		Fail(w, r, err)
	default: // only a broken connection tells the caller that the answer is not whole
		call.note("error", err.Error())
		panic(http.ErrAbortHandler)
	}
}
