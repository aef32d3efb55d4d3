package api

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

type fixture struct {
	*Router
	audit bytes.Buffer
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{}
	f.Router = NewRouter(tenant.Keys{Dir: t.TempDir()}, slog.New(slog.NewJSONHandler(&f.audit, nil)), prometheus.NewRegistry())
	f.Keyed("POST /echo", func(w http.ResponseWriter, r *http.Request, _ *tenant.Tenant) error {
		var body struct{ N int }
		if err := Decode(w, r, &body); err != nil {
			return err
		}
		return Reply(w, http.StatusOK, body.N)
	})
	f.Keyed("POST /fault", func(http.ResponseWriter, *http.Request, *tenant.Tenant) error { return errors.New("/operator/path") })
	return f
}

func (f *fixture) key(t *testing.T, name string, rate int) string {
	key, err := f.keys.Add(name, tenant.Limits{Rate: rate})
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func (f *fixture) expect(t *testing.T, key, path, body string, status int, want string) {
	t.Helper()
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	r.Header.Set("X-API-Key", key)
	if f.ServeHTTP(w, r); w.Code != status || !strings.Contains(w.Body.String(), want) || strings.Contains(w.Body.String(), "/operator") {
		t.Errorf("%s %.20q: got %d %s, want %d %s", path, body, w.Code, w.Body, status, want)
	}
}

func TestAnswers(t *testing.T) {
	f := newFixture(t)
	key := f.key(t, "a", 100)
	f.expect(t, key, "/echo", "\ufeff{\r\n\"n\": 7, \"newer\": true}", 200, "7")
	f.expect(t, key, "/echo", `{"n": "7"}`, 400, "cannot be a string")
	f.expect(t, key, "/echo", strings.Repeat(" ", MaxBody+1), 413, `"code":413`)
	f.expect(t, key, "/volumes", "", 501, "does not serve POST /volumes")
	f.expect(t, key[:len(key)-1], "/volumes", "", 401, "not known")
	f.expect(t, key, "/fault", "", 500, "audit log")
	if log := f.audit.String(); strings.Count(log, "\n") != 6 || !strings.Contains(log, "/operator/path") {
		t.Errorf("the audit log is not a line a call, with the fault:\n%s", log)
	}
}

func TestEachKeyHasItsOwnRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		hasty, other := f.key(t, "hasty", 1), f.key(t, "other", 1)
		for _, status := range []int{200, 200, 429} {
			f.expect(t, hasty, "/echo", "", status, "")
		}
		f.expect(t, other, "/echo", "", 200, "")
		time.Sleep(time.Second)
		f.expect(t, hasty, "/echo", "", 200, "")
	})
}

func TestOpenRequestsAreBoundedForEachKey(t *testing.T) {
	var a admission
	var release func()
	for range MaxOpen {
		release, _ = a.admit("slow", MaxOpen)
	}
	_, full := a.admit("slow", MaxOpen)
	_, other := a.admit("other", 1)
	release()
	if _, again := a.admit("slow", MaxOpen); full == nil || other != nil || again != nil {
		t.Errorf("past the limit: %v; another key: %v; after one has ended: %v", full, other, again)
	}
}

// pipes is a listener without a network, so that its time is a test's.
type pipes struct {
	net.Listener
	conns chan net.Conn
}

func (p pipes) Close() error { close(p.conns); return nil }

func (p pipes) Accept() (net.Conn, error) {
	if conn, ok := <-p.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func TestABodyThatStallsIsAnsweredAndDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, listener := newFixture(t), pipes{conns: make(chan net.Conn)}
		server := &http.Server{Handler: f}
		defer server.Close()
		go server.Serve(listener) //nolint:errcheck // it ends with the test
		for key, want := range map[string]string{f.key(t, "a", 1): "408", "none": "401"} {
			client, served := net.Pipe()
			listener.conns <- served
			_, _ = io.WriteString(client, "POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\nX-API-Key: "+key+"\r\n\r\n{")
			if answer, _ := io.ReadAll(client); !bytes.HasPrefix(answer, []byte("HTTP/1.1 "+want)) {
				t.Errorf("got %s, want %s", answer, want)
			}
		}
	})
}
