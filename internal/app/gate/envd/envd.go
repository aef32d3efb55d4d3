// Package envd serves the calls of E2B's API that reach into one sandbox: commands,
// files and ports. E2B has a daemon of that name in each guest. Here the host answers
// for it, so that any image works.
package envd

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// daemonPort is where SDKs expect the daemon. It never reaches a guest.
	daemonPort = "49983"

	idHeader      = "E2b-Sandbox-Id"
	portHeader    = "E2b-Sandbox-Port"
	accessHeader  = "X-Access-Token"
	trafficHeader = "E2b-Traffic-Access-Token"
)

type server struct {
	router       *api.Router
	service      *service.Service
	privatePorts bool
	// routes are the daemon's, by path.
	routes   map[string]api.Handler
	watchers watchers
	ports    *http.Transport
}

// Mount makes the router pass on the requests that name a sandbox, until ctx ends.
// privatePorts says that no sandbox's ports are open.
func Mount(ctx context.Context, router *api.Router, sandboxes *service.Service, privatePorts bool) {
	s := &server{router: router, service: sandboxes, privatePorts: privatePorts, ports: newPortTransport()}
	s.routes = map[string]api.Handler{
		"/health": func(w http.ResponseWriter, _ *http.Request) error { return api.Reply(w, http.StatusNoContent, nil) },
		"/files":  transfer,
	}
	s.addProcessRoutes()
	s.addFilesystemRoutes()
	go s.watchers.sweepLoop(ctx, sandboxes)
	router.Divert(s.choose)
}

// portHost matches PORT-ID.DOMAIN, under any domain. A fleet's ids are longer.
var portHost = regexp.MustCompile(`^([0-9]{1,5})-([a-z0-9]{26}(?:[a-z0-9]{8})?)\.`)

// Addressee returns the sandbox and port that a request names, if it does.
func Addressee(r *http.Request) (id, port string) {
	if m := portHost.FindStringSubmatch(strings.ToLower(r.Host)); m != nil {
		return m[2], m[1]
	}
	return r.Header.Get(idHeader), cmp.Or(r.Header.Get(portHeader), daemonPort)
}

func (s *server) choose(r *http.Request) (string, api.Handler) {
	id, port := Addressee(r)
	switch {
	case id != "" && port != daemonPort:
		return "port", func(w http.ResponseWriter, r *http.Request) error { return s.forward(w, r, id, port) }
	case IsSigned(r):
		return "signed /files", func(w http.ResponseWriter, r *http.Request) error { return s.signed(w, r, id) }
	case id == "":
		return "", nil
	}
	route, handle := r.URL.Path, s.routes[r.URL.Path]
	if handle == nil {
		route, handle = "envd", func(_ http.ResponseWriter, r *http.Request) error { return api.NotServed(r.URL.EscapedPath()) }
	}
	return route, func(w http.ResponseWriter, r *http.Request) error {
		record, err := s.service.Lookup(id)
		if err != nil || !same(r.Header.Get(accessHeader), record.AccessToken) {
			return errGone // the wrong token learns no more than the wrong id
		}
		if r, err = s.enter(r, record, s.router.Admit); err != nil {
			return err
		}
		return handle(w, r)
	}
}

func same(given, secret string) bool {
	return subtle.ConstantTimeCompare([]byte(given), []byte(secret)) == 1
}

// errGone has the status and the words by which SDKs know a sandbox that does not
// run. To them a 404 is a missing file.
var errGone = api.Errorf(http.StatusBadGateway, "The sandbox was not found")

// errRevoked is for a sandbox whose key was removed. It is answered as one that never was.
var errRevoked = fmt.Errorf("its key was removed: %w", errGone)

// visit is a request's sandbox, and the user for whom it acts there.
type visit struct {
	service.Sandbox
	as sandbox.Access
}

type visitKey struct{}

func visitOf(ctx context.Context) *visit { return ctx.Value(visitKey{}).(*visit) }

// enter is for a request that has shown its right to a sandbox.
func (s *server) enter(r *http.Request, record service.Record, admit func(*http.Request, string) (*tenant.Tenant, error)) (*http.Request, error) {
	api.Note(r.Context(), "sandbox", record.NodeID)
	t, err := admit(r, record.Tenant)
	v := &visit{}
	if err == nil {
		v.Sandbox, err = s.service.Running(r.Context(), t, record.ID)
	}
	if errors.Is(err, tenant.ErrUnknown) {
		return nil, errRevoked
	} else if gone(err) {
		return nil, errGone
	}
	v.as.User, _, _ = r.BasicAuth()
	return r.WithContext(context.WithValue(r.Context(), visitKey{}, v)), err
}

// fromHome makes a relative path start at the user's home, and not at the working directory.
func fromHome(path string) string {
	if strings.HasPrefix(path, "/") || path == "~" || strings.HasPrefix(path, "~/") {
		return path
	}
	return "~/" + path
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, api.Errorf(http.StatusBadRequest, "%.20q is not a port: write a number from 1 to 65535", text)
	}
	return uint16(port), nil
}
