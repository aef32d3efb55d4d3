package gate

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/envd"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// These tests need a guest that misbehaves, or a state that a real one is seldom in.

type stubNode struct {
	service.Node
	guests map[string]*stubGuest
}

func (stubNode) Describe(context.Context, string) (*snapshotfmt.Config, error) {
	return &snapshotfmt.Config{}, nil
}
func (stubNode) List(context.Context) ([]sandbox.Info, error) { return nil, nil }
func (stubNode) PausedSize(context.Context, string) int64     { return 1 }
func (stubNode) RemoveTemplate(context.Context, string) error { return nil }

func (n stubNode) Find(_ context.Context, id string) (service.Guest, error) { return n.guests[id], nil }

func (n stubNode) Start(_ context.Context, _ string, opts sandbox.StartOptions) (service.Guest, error) {
	g := &stubGuest{info: sandbox.Info{ID: service.NewID(), State: sandbox.StateRunning, Allow: opts.Allow}}
	n.guests[g.info.ID] = g
	return g, nil
}

type stubGuest struct {
	service.Guest
	info     sandbox.Info
	ttl      time.Duration
	snapshot sandbox.Snapshot
	// server is the address of all its ports.
	server string
	input  chan string
}

func (g *stubGuest) Info() sandbox.Info         { return g.info }
func (g *stubGuest) Wait(context.Context) error { return nil }

func (g *stubGuest) Update(_ context.Context, u sandbox.Update) error {
	if _, err := u.Bind(); err != nil {
		return err
	} else if len(u.Inject) > 0 {
		return errors.New("the guest keeps its certificates from being written")
	} else if u.TTL != nil {
		g.ttl = *u.TTL
	}
	g.info.Allow = append(slices.DeleteFunc(slices.Clone(g.info.Allow), func(entry string) bool { return slices.Contains(u.Revoke, entry) }), u.Allow...)
	return nil
}

func (g *stubGuest) Snapshot(context.Context, sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	return g.snapshot, nil
}

func (g *stubGuest) Pause(context.Context, sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	g.info.State = sandbox.StatePaused
	return sandbox.Snapshot{}, nil
}

func (g *stubGuest) Dial(context.Context, int) (net.Conn, error) { return net.Dial("tcp", g.server) }

func (g *stubGuest) Control(_ context.Context, pid int, c sandbox.Control) error {
	g.input <- fmt.Sprint(pid, " ", string(c.Input))
	return nil
}

// bloated is how a hostile guest describes a file.
func bloated() sandbox.FileInfo {
	return sandbox.FileInfo{Path: "/a", Xattrs: map[string]string{"user.other": strings.Repeat("x", 1<<20)}}
}

func (g *stubGuest) WriteFrom(context.Context, string, io.Reader, sandbox.WriteOptions) (sandbox.FileInfo, error) {
	return bloated(), nil
}

func (g *stubGuest) Watch(context.Context, string, sandbox.WatchOptions) (sandbox.Watcher, error) {
	return endlessWatcher{}, nil
}

type endlessWatcher struct{}

func (endlessWatcher) Sync() error  { return nil }
func (endlessWatcher) Close() error { return nil }
func (endlessWatcher) Next() (sandbox.FileEvent, error) {
	return sandbox.FileEvent{Op: sandbox.OpWrite, Info: new(bloated())}, nil
}

// stubbed is a service on a stubNode, with one tenant.
type stubbed struct {
	*service.Service
	t      *testing.T
	config service.Config
	keys   tenant.Keys
	owner  *tenant.Tenant
}

func newStubbed(t *testing.T, allow ...string) *stubbed {
	s := &stubbed{t: t, keys: tenant.Keys{Dir: t.TempDir()}}
	s.config = service.Config{Node: stubNode{guests: map[string]*stubGuest{}}, Dir: t.TempDir(), Log: logging.Discard}
	s.owner = fatal.Must(s.keys.Authenticate(fatal.Must(s.keys.Add("a", tenant.DefaultLimits))))
	s.restart(allow...)
	return s
}

func (s *stubbed) restart(allow ...string) {
	s.config.Allow = allow
	s.Service = fatal.Must(service.Open(s.t.Context(), s.config))
}

func (s *stubbed) create(spec service.Spec) (service.Sandbox, *stubGuest) {
	if spec.Template == "" {
		spec.Template = "base"
	}
	box := fatal.Must(s.Create(s.t.Context(), s.owner, spec))
	return box, box.Guest.(*stubGuest)
}

// inside returns ask for the routes of one sandbox.
func (s *stubbed) inside(box service.Sandbox) func(route, body string, headers ...string) string {
	router := api.NewRouter(s.keys, logging.Discard, prometheus.NewRegistry())
	envd.Mount(s.t.Context(), router, s.Service, false)
	server := httptest.NewServer(router)
	s.t.Cleanup(server.Close)
	return func(route, body string, headers ...string) string {
		return ask(server.URL, route, body, append(headers, "E2b-Sandbox-Id", box.ID, "X-Access-Token", box.AccessToken)...)
	}
}

// ask returns the status and the body of an answer. headers are names and values in turn.
func ask(url, route, body string, headers ...string) string {
	method, path, _ := strings.Cut(route, " ")
	request := fatal.Must(http.NewRequest(method, url+path, strings.NewReader(body)))
	request.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply := fatal.Must(http.DefaultClient.Do(request)) //nolint:bodyclose // it is, below
	defer reply.Body.Close()
	return fmt.Sprint(reply.StatusCode, " ", string(fatal.Must(io.ReadAll(reply.Body))))
}

func TestNoSandboxKeepsAnEarlierCeiling(t *testing.T) {
	s := newStubbed(t, "old.test")
	_, hostile := s.create(service.Spec{Network: service.Network{Headers: map[string]map[string]string{"a.test": {"A": "b"}}}})
	var most service.Network
	for i := range 4095 {
		most.Allow = append(most.Allow, fmt.Sprint("h", i, ".test"))
	}
	_, full := s.create(service.Spec{Network: most})
	s.restart("a.test", "b.test")
	if !slices.Equal(hostile.info.Allow, []string{"a.test", "b.test"}) || len(full.info.Allow) > 0 {
		t.Errorf("a hostile guest may reach %q, and one with a full list has %d entries", hostile.info.Allow, len(full.info.Allow))
	}
}

func TestConnectingToAnOverdueSandboxLeavesItADeadline(t *testing.T) {
	s := newStubbed(t)
	box, guest := s.create(service.Spec{})
	guest.info.Expires = time.Now().Add(-time.Hour) // as when its pause has failed
	if _, _, err := s.Connect(t.Context(), s.owner, box.ID, 0, false); err != nil || guest.ttl == 0 {
		t.Errorf("got %v, and a time-to-live of %v, where zero is for ever", err, guest.ttl)
	}
}

func TestAllThatATenantKeepsIsCounted(t *testing.T) {
	s, ctx := newStubbed(t), t.Context()
	s.owner.Limits.Stored = 1500
	fits := func(more int64) bool { return s.CheckStored(s.owner, more) == nil }
	box, guest := s.create(service.Spec{})
	guest.snapshot = sandbox.Snapshot{Stored: 10, Uploaded: 1000}
	snapshot := fatal.Must(s.Snapshot(ctx, s.owner, box.ID, ""))
	if !fits(500) || fits(501) {
		t.Error("a snapshot does not count as what was copied for it")
	}
	for range 2 {
		box, _ = s.create(service.Spec{Template: snapshot.ID})
		fatal.Must(0, s.Pause(ctx, s.owner, box.ID, false))
	}
	fatal.Must(0, s.RemoveTemplate(ctx, s.owner, snapshot.ID))
	if !fits(498) || fits(499) {
		t.Error("a deleted template that paused sandboxes hold does not count once")
	}
}

func TestAGuestCannotFillAnAnswerWithoutEnd(t *testing.T) {
	s := newStubbed(t)
	box, _ := s.create(service.Spec{})
	ask := s.inside(box)
	form := strings.Repeat("--b\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\n\r\n", 100) + "--b--"
	if got := ask("POST /files", form, "Content-Type", "multipart/form-data; boundary=b"); !strings.HasPrefix(got, "413 ") {
		t.Errorf("an upload: got %.100s", got)
	}
	watcher := strings.TrimPrefix(ask("POST /filesystem.Filesystem/CreateWatcher", "{}"), "200 ")
	if got := strings.Count(ask("POST /filesystem.Filesystem/GetWatcherEvents", watcher), "EVENT_TYPE_WRITE"); got != 16 {
		t.Errorf("a poll took %d events of 1 MiB", got)
	}
}

func TestAPortThatSpeaksTLS(t *testing.T) {
	s := newStubbed(t)
	box, guest := s.create(service.Spec{HTTPSPorts: []uint16{8443}})
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.URL, r.Header["X-Access-Token"]) }))
	defer server.Close()
	guest.server = server.Listener.Addr().String()
	if got := s.inside(box)("GET /a?b", "", "E2b-Sandbox-Port", "8443"); got != "200 /a?b []" {
		t.Errorf("got %s", got)
	}
}

func TestStreamedInput(t *testing.T) {
	s := newStubbed(t)
	box, guest := s.create(service.Spec{})
	guest.input = make(chan string, 9)
	var frames []byte
	for _, event := range []string{`{"start": {"process": {"pid": 7}}}`, `{"data": {"input": {"stdin": "YQ=="}}}`, `{"keepalive": {}}`, `{"data": {"input": {"pty": "Yg=="}}}`} {
		frames = append(binary.BigEndian.AppendUint32(append(frames, 0), uint32(len(event))), event...)
	}
	got := s.inside(box)("POST /process.Process/StreamInput", string(frames), "Content-Type", "application/connect+json")
	if got != "200 \x00\x00\x00\x00\x02{}\x02\x00\x00\x00\x02{}" || len(guest.input) != 2 || <-guest.input != "7 a" || <-guest.input != "7 b" {
		t.Errorf("got %q", got)
	}
}
