package daemon

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/sandbox"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/registry"
)

func (d *daemon) listPools(w http.ResponseWriter, _ *http.Request) error {
	return respond(w, http.StatusOK, d.pools.statuses())
}

func (d *daemon) refresh(w http.ResponseWriter, r *http.Request) error {
	if err := d.reload(); err != nil {
		return invalidf("%w", err)
	}
	if err := d.pools.refreshAll(r.Context()); err != nil {
		return err
	}
	return d.listPools(w, r)
}

func (d *daemon) claim(w http.ResponseWriter, r *http.Request) error {
	began := time.Now()
	var claim httpapi.Claim
	if err := decode(r, &claim); err != nil {
		return err
	}
	ref, err := registry.ParseRef(claim.Template)
	if err != nil {
		return invalidf("template: %w", err)
	}
	opts, err := checkOptions(claim.Options)
	if err != nil {
		return invalidf("%w", err)
	}
	var s *host.Sandbox
	label := otherTemplates
	switch pool := d.pools.find(ref); {
	case pool != nil && claim.WarmDigest != "":
		label = ref.String()
		s, err = pool.ClaimWarm(r.Context(), claim.WarmDigest, opts)
	case pool != nil:
		label = ref.String()
		s, err = pool.Claim(r.Context(), opts)
	case claim.WarmDigest != "":
		err = fmt.Errorf("%w: %s has no pool", host.ErrNotWarm, ref)
	default:
		s, err = d.Host.Start(r.Context(), ref.String(), opts)
	}
	d.claims.observe(label, time.Since(began), err)
	if err != nil {
		return err
	}
	return created(w, r, s.Info(), s)
}

// created stops new sandboxes if the caller cannot be given their ids.
func created(w http.ResponseWriter, r *http.Request, result any, made ...*host.Sandbox) error {
	if respond(w, http.StatusCreated, result) != nil || http.NewResponseController(w).Flush() != nil {
		for _, s := range made {
			_ = s.Stop(context.WithoutCancel(r.Context())) // nobody could be told of a failure
		}
	}
	return nil
}

func checkOptions(options httpapi.Options) (host.StartOptions, error) {
	opts, err := options.Decode()
	if err != nil {
		return opts, err
	}
	// A value from the caller's variable must not be fetched anew from the daemon's.
	keepValue := func(s *host.Secret) {
		if s.Value != nil {
			s.Environ = nil
		}
	}
	for i := range opts.Secrets {
		keepValue(&opts.Secrets[i])
	}
	for i := range opts.Inject {
		keepValue(&opts.Inject[i].From)
	}
	paths := append(sourcePaths(opts.Inject), opts.Project, opts.AuditLog)
	for _, s := range opts.Secrets {
		paths = append(paths, s.File, s.Dir)
	}
	return opts, checkPaths(paths...)
}

func sourcePaths(injections []host.Injection) (paths []string) {
	for _, i := range injections {
		paths = append(paths, i.From.File, i.From.Dir)
	}
	return paths
}

func checkPaths(paths ...string) error {
	for _, path := range paths {
		if path != "" && !filepath.IsAbs(path) {
			return fmt.Errorf("the daemon does not know your working directory: make %q absolute", path)
		}
	}
	return nil
}

// list leaves out the sandboxes that are nobody's yet.
func (d *daemon) list(w http.ResponseWriter, r *http.Request) error {
	query, err := url.ParseQuery(r.URL.RawQuery)
	terms := query["filter"]
	if delete(query, "filter"); err != nil || len(query) > 0 {
		return invalidf("the only parameter is filter, as in ?filter=label=KEY=VALUE&filter=state=paused")
	}
	filter, err := sandbox.ParseFilter(terms...)
	if err != nil {
		return err
	}
	all, err := d.Host.Sandboxes()
	if err != nil {
		return err
	}
	claimed := []host.SandboxInfo{}
	for _, info := range all {
		if filter.Match(info) && (filter.ChoosesState() || info.State != host.StateStarting && info.State != host.StateWarm) {
			claimed = append(claimed, info)
		}
	}
	return respond(w, http.StatusOK, claimed)
}

func inspect(w http.ResponseWriter, _ *http.Request, s *host.Sandbox) error {
	return respond(w, http.StatusOK, s.Info())
}

func stop(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return done(w, s.Stop(context.WithoutCancel(r.Context())))
}

func setTTL(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.TTL
	if err := decode(r, &request); err != nil {
		return err
	}
	if request.TTL == nil {
		return invalidf(`the request has no ttl: write {"ttl": "10m"}, or "0s" for no limit`)
	}
	if err := s.SetTTL(r.Context(), time.Duration(*request.TTL)); err != nil {
		return err
	}
	return inspect(w, r, s)
}

func update(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.Update
	if err := decode(r, &request); err != nil {
		return err
	}
	u := request.Decode()
	if err := checkPaths(sourcePaths(u.Inject)...); err != nil {
		return errkind.Invalid(err)
	}
	if err := s.Update(r.Context(), u); err != nil {
		return err
	}
	return inspect(w, r, s)
}

func stats(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return result[sandbox.Stats](w, http.StatusOK)(s.Stats(r.Context()))
}

func forward(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var port host.Port
	if err := decode(r, &port); err != nil {
		return err
	}
	return result[host.Port](w, http.StatusCreated)(s.Forward(r.Context(), port))
}

// tunnel turns the request's connection into one to a port of the guest. Unlike a
// forwarded port, it is open to nobody else on the host.
func tunnel(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	port, err := strconv.ParseUint(r.PathValue("port"), 10, 16)
	if err != nil || port == 0 {
		return invalidf("%q is not a port between 1 and 65535", r.PathValue("port"))
	}
	if !strings.EqualFold(r.Header.Get("Upgrade"), httpapi.Tunnel) {
		return invalidf("the request needs the header Upgrade: %s", httpapi.Tunnel)
	}
	guest, err := s.Dial(r.Context(), int(port))
	if err != nil {
		return err
	}
	defer guest.Close()
	client, early, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	defer client.Close()
	_, _ = io.WriteString(client, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+httpapi.Tunnel+"\r\n\r\n")
	_, _ = io.CopyN(guest, early, int64(early.Reader.Buffered())) // Splice meets any fault of either again
	wire.Splice(client.(wire.Conn), guest.(wire.Conn))
	return nil
}
