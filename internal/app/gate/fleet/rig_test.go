package fleet

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/builds"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/control"
	"github.com/sbxkit/sbxkit/internal/app/gate/envd"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
)

// rig is a fleet in this process: real gateways, TLS and store, on pretended machines.
type rig struct {
	*world
	*clustertest.Fake
	keys       tenant.Keys
	key, store string
	// secrets has the directory for each certificate's name.
	secrets map[string]string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{
		world: &world{t: t, pushed: map[digest.Digest]state{}}, Fake: clustertest.Memory(),
		keys: tenant.Keys{Dir: t.TempDir()}, store: t.TempDir(), secrets: map[string]string{},
	}
	r.key = fatal.Must(r.keys.Add("test", tenant.DefaultLimits))
	var roots []byte
	write := func(name, file string, data []byte) {
		fatal.Must(0, os.WriteFile(filepath.Join(r.secrets[name], file), data, 0o600))
	}
	for _, name := range []string{cluster.NodeName, cluster.GatewayName} {
		config, root := testserver.TLSFor(t, name)
		r.secrets[name], roots = t.TempDir(), append(roots, fatal.Must(os.ReadFile(root))...)
		write(name, cluster.CertFile, fatal.Must(os.ReadFile(root)))
		write(name, cluster.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: fatal.Must(x509.MarshalPKCS8PrivateKey(config.Certificates[0].PrivateKey))}))
		write(name, cluster.SealFile, []byte(service.NewID()+service.NewID()))
	}
	write(cluster.NodeName, cluster.CAFile, roots)
	write(cluster.GatewayName, cluster.CAFile, roots)
	return r
}

func (r *rig) router() *api.Router {
	return api.NewRouter(r.keys, logging.Discard, prometheus.NewRegistry())
}

// swaps lets a test come between a node and the records of moved sandboxes.
type swaps struct {
	cluster.Backend[cluster.Moved]
	hook atomic.Pointer[func(e cluster.Entry[cluster.Moved], swap func() error) error]
}

func (s *swaps) Swap(ctx context.Context, e cluster.Entry[cluster.Moved]) (written cluster.Entry[cluster.Moved], err error) {
	swap := func() (err error) {
		written, err = s.Backend.Swap(context.WithoutCancel(ctx), e)
		return err
	}
	if hook := s.hook.Load(); hook != nil {
		err = (*hook)(e, swap)
	} else {
		err = swap()
	}
	return written, err
}

func (s *swaps) set(hook func(e cluster.Entry[cluster.Moved], swap func() error) error) {
	s.hook.Store(&hook)
}

type testNode struct {
	*Node
	rig       *rig
	name, dir string
	machine   *machine
	swaps     *swaps
	kill      func()
}

func (r *rig) node(name string) *testNode {
	n := &testNode{rig: r, name: name, dir: r.t.TempDir(), machine: r.newMachine()}
	n.start()
	return n
}

func (n *testNode) start() {
	r, server := n.rig, httptest.NewUnstartedServer(nil)
	ctx, cancel := context.WithCancel(r.t.Context())
	own, address := *r.Cluster, server.Listener.Addr().String()
	n.swaps = &swaps{Backend: own.Moved}
	own.Moved = n.swaps
	membership := fatal.Must(cluster.Join(ctx, &own, n.name, func(m *cluster.Member) {
		m.Address, m.Templates = address, map[string]cluster.Report{"base": {Version: "base:1", Memory: testConfig.Machine.Memory}}
		m.Profile = platform.Profile{Arch: "amd64", VMMs: []vmm.Info{{Name: "qemu", SnapshotVersion: "1"}}}
	}))
	store := r.store
	if store != "" {
		store = "file://" + store
	}
	n.Node = fatal.Must(OpenNode(ctx, NodeConfig{
		Membership: membership, Shared: n.machine, Own: n.machine, Secrets: r.secrets[cluster.NodeName], DrainTimeout: time.Hour, Log: logging.Discard,
		Service: service.Config{Dir: n.dir, Store: store, Allow: []string{"*"}, Log: logging.Discard},
	}))
	router := r.router()
	control.Mount(router, n.service, "localhost")
	envd.Mount(ctx, router, n.service, false)
	builds.Open(ctx, builds.Config{Service: n.service, Keys: r.keys, Dirs: home.Dirs{Data: n.dir, Cache: n.dir}, Log: logging.Discard}).Mount(router)
	server.Config.Handler, server.TLS = n.Handler(router), fatal.Must(NodeTLS(r.secrets[cluster.NodeName]))
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelWarn)
	server.StartTLS()
	n.kill = func() { cancel(); server.Close() }
	r.t.Cleanup(n.kill)
}

func (n *testNode) stop() { n.Stop(n.rig.t.Context()) }

type testFront struct {
	*Front
	t        *testing.T
	url, key string
}

func (r *rig) front() *testFront {
	f, router := fatal.Must(OpenFront(r.t.Context(), r.Cluster, r.keys, r.secrets[cluster.GatewayName])), r.router()
	// A kept connection to a node that a test has killed would fail in a way that depends on timing.
	f.transport.DisableKeepAlives = true
	f.Mount(router)
	server := httptest.NewServer(router)
	r.t.Cleanup(server.Close)
	return &testFront{f, r.t, server.URL, r.key}
}

func (f *testFront) try(method, path string, body io.Reader, header http.Header) (status int, _ string) {
	request := fatal.Must(http.NewRequestWithContext(f.t.Context(), method, f.url+path, body))
	if request.Header = header; header == nil {
		request.Header = http.Header{"X-Api-Key": {f.key}}
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	return response.StatusCode, string(fatal.Must(io.ReadAll(response.Body)))
}

// want makes a call such as "POST /sandboxes", and returns the answer.
func (f *testFront) want(status int, call, body string) string {
	f.t.Helper()
	method, path, _ := strings.Cut(call, " ")
	got, answer := f.try(method, path, strings.NewReader(body), nil)
	if got != status {
		f.t.Fatalf("%s: got %d, want %d: %s", call, got, status, answer)
	}
	return answer
}

type box struct{ SandboxID, EnvdAccessToken, State, EndAt string }

func (b box) path() string { return "/sandboxes/" + b.SandboxID }

func decode[T any](text string) (v T) {
	fatal.Must(0, json.Unmarshal([]byte(text), &v))
	return v
}

func (f *testFront) create(body string) box {
	f.t.Helper()
	return decode[box](f.want(http.StatusCreated, "POST /sandboxes", cmp.Or(body, `{"timeout": 7200}`)))
}

func (f *testFront) file(b box, method string, body io.Reader) (int, string) {
	return f.try(method, "/files?path=f", body, http.Header{
		"E2b-Sandbox-Id": {b.SandboxID}, "X-Access-Token": {b.EnvdAccessToken}, "Content-Type": {"application/octet-stream"},
	})
}

func (f *testFront) write(b box, text string) {
	f.t.Helper()
	if status, answer := f.file(b, http.MethodPost, strings.NewReader(text)); status != http.StatusOK {
		f.t.Errorf("writing: %d: %s", status, answer)
	}
}

func (f *testFront) wantDisk(b box, want string) {
	f.t.Helper()
	if status, disk := f.file(b, http.MethodGet, nil); status != http.StatusOK || disk != want {
		f.t.Errorf("reading: got %d and %.200q (%d bytes), want %.200q (%d)", status, disk, len(disk), want, len(want))
	}
}

// states lists the tenant's sandboxes.
func (f *testFront) states() string {
	var states []string
	for _, b := range decode[[]box](f.want(http.StatusOK, "GET /v2/sandboxes", "")) {
		states = append(states, b.State)
	}
	slices.Sort(states)
	return strings.Join(states, " ")
}

// holders has the node of each record, or "store".
func (r *rig) holders() string {
	var all []string
	for _, e := range fatal.Must(r.Moved.ReadAll(r.t.Context(), "")) {
		all = append(all, cmp.Or(e.Value.Node, "store"))
	}
	slices.Sort(all)
	return strings.Join(all, " ")
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
