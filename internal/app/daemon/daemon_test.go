package daemon

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/registry"
)

// These tests need no guest: their templates do not exist. e2e has the rest.

func testConfig(t testing.TB, refs ...string) Config {
	dir := filepath.Join(t.TempDir(), strings.Repeat("deep/", 25))
	h, err := host.Open(host.Options{Home: dir})
	if err != nil {
		t.Fatal(err)
	}
	return Config{Host: h, Socket: filepath.Join(dir, "daemon.sock"), Log: logging.New(t.Logf), Wanted: func() (*host.Wanted, error) {
		var wanted host.Wanted
		for _, ref := range refs {
			wanted.Templates = append(wanted.Templates, host.WantedTemplate{Ref: ref, Pool: 1})
		}
		return &wanted, nil
	}}
}

// start returns when the daemon has told systemd that it is ready.
func start(t *testing.T, config Config) (c *client.Client, stop func()) {
	t.Helper()
	manager, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Net: "unixgram"})
	if err != nil {
		t.Fatal(err)
	}
	defer manager.Close()
	t.Setenv("NOTIFY_SOCKET", manager.LocalAddr().String())
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- Run(ctx, config) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	t.Cleanup(stop)
	_ = manager.SetReadDeadline(time.Now().Add(time.Minute))
	state := make([]byte, 64)
	if n, err := manager.Read(state); err != nil || string(state[:n]) != "READY=1" {
		t.Fatalf("systemd was told %q: %v", state[:n], err)
	}
	c, _ = client.New(config.Socket)
	t.Cleanup(c.Close)
	return c, stop
}

func TestOneDaemonOwnsTheSocket(t *testing.T) {
	config := testConfig(t)
	if err := errors.Join(os.MkdirAll(filepath.Dir(config.Socket), 0o755), os.WriteFile(config.Socket, nil, 0o666)); err != nil {
		t.Fatal(err) // what a killed daemon leaves
	}
	c, stop := start(t, config)
	if info, err := os.Stat(config.Socket); err != nil || info.Mode() != os.ModeSocket|0o600 {
		t.Errorf("the socket: %v, %v", info, err)
	}
	if err := Run(t.Context(), config); err == nil || !strings.Contains(err.Error(), "other daemon") {
		t.Errorf("a second daemon: %v", err)
	}
	if _, err := c.Pools(t.Context()); err != nil {
		t.Errorf("the first daemon, after that: %v", err)
	}
	stop()
	if _, err := c.Pools(t.Context()); !errors.Is(err, client.ErrUnreachable) {
		t.Errorf("with no daemon: %v", err)
	}
	start(t, config)
	if _, err := c.Pools(t.Context()); err != nil {
		t.Errorf("the same client, after a restart: %v", err)
	}
}

func TestAnotherUserIsTurnedAwayWhateverTheFileMode(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil || os.Geteuid() != 0 {
		t.Skip("being another user takes root and curl")
	}
	config, dir := testConfig(t), t.TempDir()
	config.Socket = filepath.Join(dir, "s")
	start(t, config)
	if err := errors.Join(os.Chmod(dir, 0o755), os.Chmod(config.Socket, 0o666)); err != nil {
		t.Fatal(err)
	}
	t.Chdir(dir)
	for uid, answered := range map[uint32]bool{0: true, 65534: false} {
		// The first word shows that it was not the file's mode that refused.
		curl := exec.Command("sh", "-c", `test -w s && echo open && curl -qs --noproxy '*' --unix-socket s http://localhost/healthz`)
		curl.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid}}
		out, err := curl.Output()
		if reply, open := strings.CutPrefix(string(out), "open\n"); !open || (reply == "ok\n") != answered {
			t.Errorf("uid %d got %q: %v", uid, out, err)
		}
	}
}

func TestErrorsKeepTheirKind(t *testing.T) {
	c, _ := start(t, testConfig(t, "missing:latest"))
	ctx := t.Context()
	_, noSandbox := c.Sandbox(ctx, "../../pools")
	_, badRef := c.Claim(ctx, "no spaces", host.StartOptions{})
	_, pooled := c.Claim(ctx, "missing", host.StartOptions{})
	_, unpooled := c.Claim(ctx, "other", host.StartOptions{})
	_, notWarm := c.ClaimWarm(ctx, "missing", "sha256:0", host.StartOptions{})
	_, refresh := c.Refresh(ctx)
	for i, c := range [][2]error{
		{noSandbox, host.ErrNoSandbox}, {badRef, host.ErrInvalidOption}, {notWarm, host.ErrNotWarm},
		{pooled, registry.ErrNotFound}, {unpooled, registry.ErrNotFound}, {refresh, registry.ErrNotFound},
	} {
		if !errors.Is(c[0], c[1]) {
			t.Errorf("case %d: got %v, want %v", i, c[0], c[1])
		}
	}
	if pools, _ := c.Pools(ctx); len(pools) != 1 || pools[0].Ready || pools[0].Error == "" {
		t.Errorf("pools: %+v", pools)
	}
}

func testDaemon(t testing.TB, refs ...string) *daemon {
	config := testConfig(t, refs...)
	config.Interval = time.Hour
	d := &daemon{Config: config, pools: newPoolSet(config)}
	t.Cleanup(d.pools.close)
	if err := d.reload(); err != nil {
		t.Fatal(err)
	}
	return d
}

func request(routes []route, method, path, body string) (status int, reply string) {
	w := httptest.NewRecorder()
	newHandler(routes).ServeHTTP(w, httptest.NewRequest(method, path, strings.NewReader(body)))
	return w.Code, w.Body.String()
}

func TestBadClaimsNameTheirFault(t *testing.T) {
	routes := testDaemon(t).routes()
	for body, want := range map[string]string{
		``:                            "needs a JSON body",
		`{"template":`:                "unexpected EOF",
		`{"template":"a"} {}`:         "more after",
		`{"template":"a","tll":"1m"}`: `unknown field \"tll\"`,
		`{"template":"a","ttl":60}`:   "with a unit",
		"\ufeff{\"template\":\"a\",\r\n\"ttl\":\"60\"}":                       "no unit",
		`{"template":"a","project":"src"}`:                                    "absolute",
		`{"template":"a","allow":["10.0.0"]}`:                                 "allowlist entry",
		`{"template":"a","secrets":[{"id":"x"}]}`:                             "exactly one source",
		`{"template":"a","secrets":[{"id":"x","value":"v","base64":"dg=="}]}`: "both",
		`{"template":"` + strings.Repeat("a", maxMessage) + `"}`:              "larger than",
	} {
		if status, reply := request(routes, http.MethodPost, "/v1/sandboxes", body); status != http.StatusBadRequest || !strings.Contains(reply, want) {
			t.Errorf("%.60s: %d %s, want %q", body, status, reply, want)
		}
	}
}

func TestTheListOfTemplatesIsReadAgain(t *testing.T) {
	d := testDaemon(t, "a", "b")
	if status, reply := request(d.routes(), http.MethodGet, "/readyz", ""); status != http.StatusServiceUnavailable || reply != "a:latest is not ready\nb:latest is not ready\n" {
		t.Errorf("readiness: %d %q", status, reply)
	}
	d.Wanted = func() (*host.Wanted, error) { return nil, errors.New("half saved") }
	if d.reload() == nil || len(d.pools.statuses()) != 2 {
		t.Errorf("after a broken list: %+v", d.pools.statuses())
	}
	d.Wanted = func() (*host.Wanted, error) {
		return &host.Wanted{Templates: []host.WantedTemplate{{Ref: "b:latest", Pool: 7}}}, nil
	}
	if err, pools := d.reload(), d.pools.statuses(); err != nil || len(pools) != 1 || pools[0].Size != 7 {
		t.Errorf("after a new list: %+v, %v", pools, err)
	}
}

func TestTheStatusAddressServesNothingElse(t *testing.T) {
	d := testDaemon(t)
	for _, route := range d.routes() {
		method, path, _ := strings.Cut(route.pattern, " ")
		status, _ := request(d.statusRoutes(), method, path, "")
		if public := path == "/healthz" || path == "/readyz" || path == "/metrics"; public != (status != http.StatusNotFound) {
			t.Errorf("%s: status %d", route.pattern, status)
		}
	}
}

func TestPrometheusAcceptsTheMetrics(t *testing.T) {
	ref := "file://" + t.TempDir() + `/a "b\c/name:latest`
	d := testDaemon(t, ref)
	d.claims.observe(ref, 7*time.Millisecond, nil)
	d.claims.observe(otherTemplates, time.Hour, nil)
	d.claims.observe(otherTemplates, 0, io.EOF)
	_, page := request(d.routes(), http.MethodGet, "/metrics", "")
	if problems, err := promlint.New(strings.NewReader(page)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("%v, %v in:\n%s", problems, err, page)
	}
	for _, want := range []string{
		`name:latest",le="0.005"} 0`, `name:latest",le="0.01"} 1`, `{template="other",le="60"} 0`,
		`{template="other",le="+Inf"} 1`, `sbx_claim_errors_total{template="other"} 1`,
	} {
		if !strings.Contains(page, want+"\n") {
			t.Errorf("no %s in:\n%s", want, page)
		}
	}
}

func FuzzClaim(f *testing.F) {
	f.Add(`{"template":"a:b","ttl":"1m","project":"/src","secrets":[{"id":"x","value":"v","ttl":"5s"}]}`)
	f.Fuzz(func(t *testing.T, body string) {
		var claim httpapi.Claim
		if err := decode(httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)), &claim); err != nil {
			if !errors.Is(err, host.ErrInvalidOption) {
				t.Fatalf("a bad request is not called one: %v", err)
			}
		} else if opts, err := checkOptions(claim.Options); err == nil && (opts.Ephemeral || opts.TTL < 0) {
			t.Fatalf("accepted %+v", opts)
		}
	})
}
