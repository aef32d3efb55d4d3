package gate

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

func newConfig(t *testing.T) Config {
	dir := t.TempDir()
	return Config{Host: fatal.Must(host.Open(host.Options{Home: dir})), Dirs: fatal.Must(home.Find(dir)), Listen: "127.0.0.1:0", Log: logging.Discard}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for want, edit := range map[string]func(*Config){
		"--insecure-http": func(c *Config) { c.Listen = ":0" },
		"not loopback":    func(c *Config) { c.Listen = "0.0.0.0:0" },
		"HOST:PORT":       func(c *Config) { c.Listen = "3000" },
		"--tls-cert":      func(c *Config) { c.TLSCert, c.TLSKey = "missing", "missing" },
		"is a URL":        func(c *Config) { c.Allow = []string{"https://a.test"} },
		"not a store":     func(c *Config) { c.Store = "ftp://x" },
	} {
		config := newConfig(t)
		edit(&config)
		if err := Run(t.Context(), config); !errors.Is(err, host.ErrInvalidOption) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func pemOf(pair tls.Certificate) (cert, key []byte) {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: fatal.Must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))})
}

func TestARenewedCertificateIsServedOnceItIsWhole(t *testing.T) {
	dir := t.TempDir()
	files := &keyPair{cert: dir + "/cert", key: dir + "/key"}
	var served []byte
	for i, name := range []string{"old.test", "new.test"} {
		config, _ := testserver.TLSFor(t, name)
		cert, key := pemOf(config.Certificates[0])
		fatal.Must(0, errors.Join(os.WriteFile(files.cert, cert, 0o600), os.Chtimes(files.cert, time.Time{}, time.Unix(int64(i+1), 0))))
		if got, _ := files.load(nil); served != nil && !bytes.Equal(got.Certificate[0], served) {
			t.Error("a certificate is served before its key has come")
		}
		fatal.Must(0, os.WriteFile(files.key, key, 0o600))
		if served = fatal.Must(files.load(nil)).Certificate[0]; !bytes.Equal(served, config.Certificates[0].Certificate[0]) {
			t.Errorf("the certificate of %s is not served", name)
		}
	}
}

func runInBackground(t *testing.T, config Config) (url string) {
	listening, ended := make(chan string, 1), make(chan error, 1)
	config.Listening = func(url string) { listening <- url }
	go func() { ended <- Run(t.Context(), config) }()
	select {
	case url = <-listening:
		t.Cleanup(func() { <-ended })
	case err := <-ended:
		t.Fatal(err)
	}
	return url
}

func TestRoutesOfBuildsAndMCPNeedAKey(t *testing.T) {
	config := newConfig(t)
	removed := fatal.Must(Keys(config.Dirs).Add("a", tenant.DefaultLimits))
	fatal.Must(0, Keys(config.Dirs).Remove("a"))
	url := runInBackground(t, config)
	for _, route := range []string{
		"POST /v3/templates", "GET /templates/a/files/" + strings.Repeat("0", 64), "POST /v2/templates/a/builds/b", "GET /templates/a/builds/b/status",
		"POST /templates/tags", "DELETE /templates/tags", "GET /templates/a/tags", "GET /templates/aliases/a", "GET /mcp", "POST /mcp", "DELETE /mcp",
	} {
		for _, key := range []string{"", removed} {
			if got := ask(url, route, "{}", "X-API-Key", key); !strings.HasPrefix(got, `401 {"code":401`) {
				t.Errorf("%s: got %s", route, got)
			}
		}
	}
}

func TestTLS(t *testing.T) {
	lender := httptest.NewUnstartedServer(nil) // of a certificate, and a client that trusts it
	lender.EnableHTTP2 = true
	lender.StartTLS()
	defer lender.Close()
	config := newConfig(t)
	cert, private := pemOf(lender.TLS.Certificates[0])
	config.TLSCert = filepath.Join(t.TempDir(), "both.pem")
	config.TLSKey = config.TLSCert
	fatal.Must(0, os.WriteFile(config.TLSCert, append(cert, private...), 0o600))
	key := fatal.Must(Keys(config.Dirs).Add("a", tenant.DefaultLimits))

	ctx, stop := context.WithCancel(t.Context())
	listening, ended := make(chan string, 1), make(chan error)
	config.Listening = func(url string) { listening <- url }
	go func() { ended <- Run(ctx, config) }()
	request := fatal.Must(http.NewRequest(http.MethodGet, <-listening+"/v2/sandboxes", nil))
	request.Header.Set("X-API-Key", key)
	reply, err := lender.Client().Do(request)
	if err != nil {
		t.Fatal(err)
	}
	if body := fatal.Must(io.ReadAll(reply.Body)); string(body) != "[]" || reply.TLS == nil || reply.ProtoMajor != 2 {
		t.Errorf("got %s over %s", body, reply.Proto)
	}
	reply.Body.Close()
	if stop(); <-ended != nil {
		t.Error("it did not end in good order")
	}
}

func TestIdleConnectionsMakeWayForNewcomers(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ConnState = newWaiting(2).track
	server.Start()
	defer server.Close()
	var idle []net.Conn
	for range 2 {
		idle = append(idle, fatal.Must(net.Dial("tcp", server.Listener.Addr().String())))
		defer idle[len(idle)-1].Close()
	}
	reply, err := server.Client().Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	reply.Body.Close()
	if _, err := idle[0].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the oldest idle connection: got %v, want its end", err)
	}
}

func TestAGatewayLeavesANodesSandboxesAlone(t *testing.T) {
	config := newConfig(t)
	fatal.Must(0, (&gateway{Config: config}).keepRecordsAs("node"))
	record := filepath.Join(Dir(config.Dirs), "sandboxes", "a.json")
	fatal.Must(0, errors.Join(os.Mkdir(filepath.Dir(record), 0o700), os.WriteFile(record, []byte("{}"), 0o600)))
	if err := Run(t.Context(), config); err == nil || !strings.Contains(err.Error(), "has sandboxes of `sbxgate node`") {
		t.Errorf("got %v", err)
	}
	fatal.Must(0, os.Remove(record))
	fatal.Must(0, (&gateway{Config: config}).keepRecordsAs("serve"))
}

func TestABuildNeedsRoom(t *testing.T) {
	config := newConfig(t)
	config.Host = fatal.Must(host.Open(host.Options{Home: t.TempDir(), Limits: host.Limits{Memory: 512 << 20}}))
	key := fatal.Must(Keys(config.Dirs).Add("a", tenant.DefaultLimits))
	config.Allow = []string{"registry.test"}
	url := runInBackground(t, config)
	_, id, _ := strings.Cut(ask(url, "POST /v3/templates", `{"name": "a", "memoryMB": 1024}`, "X-API-Key", key), `"buildID":"`)
	id, _, _ = strings.Cut(id, `"`)
	if got := ask(url, "POST /v2/templates/a/builds/"+id, `{"fromImage": "registry.test/a"}`, "X-API-Key", key); !strings.HasPrefix(got, "429") || !strings.Contains(got, "memory") {
		t.Errorf("got %s", got)
	}
}
