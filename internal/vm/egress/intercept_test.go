package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
)

type fixedValue string

func (v fixedValue) Value() (string, bool) { return string(v), v != "" }

// injected is a guest whose every connection leads to one pair of loopback
// servers. Their certificate is good for example.com and the names below it.
type injected struct {
	*testGuest
	world       *world
	control     *Control
	authorities inject.Authorities
	roots       *x509.CertPool // the guest's

	mu   sync.Mutex
	seen []string
}

func newInjected(t *testing.T, serve http.HandlerFunc) *injected {
	in := &injected{control: new(Control)}
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		in.mu.Lock()
		in.seen = append(in.seen, fmt.Sprint(r.Host, r.Header["Key"]))
		in.mu.Unlock()
		if serve != nil {
			serve(w, r)
		}
	})
	secure, plain := httptest.NewUnstartedServer(handler), httptest.NewServer(handler)
	secure.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	secure.EnableHTTP2 = true
	secure.StartTLS()
	t.Cleanup(func() { secure.Close(); plain.Close() })
	to := func(server *httptest.Server) func(net.Conn) {
		return func(conn net.Conn) {
			if far, err := net.Dial("tcp", server.Listener.Addr().String()); err == nil {
				go func() { _, _ = io.Copy(far, conn); far.Close() }()
				_, _ = io.Copy(conn, far)
			}
		}
	}
	shared := []string{"203.0.113.1"}
	in.world = &world{
		names:   map[string][]string{"api.example.com": shared, "other.example.com": shared, "impostor.test": shared},
		servers: map[string]func(net.Conn){"*": to(secure), "203.0.113.1:80": to(plain), "127.0.0.1:80": to(plain)},
	}
	in.roots = x509.NewCertPool()
	in.roots.AddCert(secure.Certificate())
	in.control.injector.Roots = in.roots.Clone()
	config := in.world.config(Policy{Allow: []string{"*", HostName + ":80"}})
	config.Control = in.control
	in.testGuest = newGuest(t, config)
	return in
}

func (in *injected) set(value string, hosts ...string) {
	var rules []inject.Rule
	for _, host := range hosts {
		rule, err := inject.NewRule(host, "key")
		if rule.Source = fixedValue(value); err != nil {
			in.t.Fatal(err)
		}
		rules = append(rules, rule)
	}
	var err error
	if in.authorities, err = in.authorities.Cover(rules); err != nil {
		in.t.Fatal(err)
	}
	in.roots.AppendCertsFromPEM(in.authorities.PEM())
	in.control.SetInjection(rules, in.authorities)
}

func (in *injected) client(http2 bool) *http.Client {
	client := in.testGuest.client()
	transport := client.Transport.(*http.Transport)
	transport.TLSClientConfig, transport.ForceAttemptHTTP2 = &tls.Config{RootCAs: in.roots}, http2
	return client
}

// ask returns the status, or 0, and what the servers saw meanwhile.
func (in *injected) ask(client *http.Client, method, url, host string) string {
	request, _ := http.NewRequestWithContext(context.Background(), method, url, nil)
	request.Host, request.Header = host, http.Header{"Key": {"mine", "too"}}
	status := 0
	if reply, err := client.Do(request); err == nil {
		_, _ = io.Copy(io.Discard, reply.Body)
		reply.Body.Close()
		status = reply.StatusCode
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	defer func() { in.seen = nil }()
	return fmt.Sprint(status, " ", strings.Join(in.seen, " "))
}

func eachProtocol(t *testing.T, test func(t *testing.T, http2 bool)) {
	t.Run("HTTP/1.1", func(t *testing.T) { test(t, false) })
	t.Run("HTTP/2", func(t *testing.T) { test(t, true) })
}

func TestOnlyItsServerGetsAHeader(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		in := newInjected(t, func(w http.ResponseWriter, r *http.Request) {
			if to := r.URL.Query().Get("to"); to != "" {
				http.Redirect(w, r, to, http.StatusFound)
			}
		})
		in.set("secret", "api.example.com", "api.example.com:80", "impostor.test", HostName+":80")
		client := in.client(http2)
		for _, c := range [][4]string{
			{"GET", "https://api.example.com", "", "200 api.example.com[secret]"},
			{"GET", "https://api.example.com", "API.example.com.:443", "200 API.example.com.:443[secret]"},
			{"GET", "https://api.example.com?to=https://other.example.com", "", "200 api.example.com[secret] other.example.com[mine too]"},
			{"GET", "https://api.example.com", "other.example.com", "421 "},
			{"GET", "https://api.example.com", "api.example.com:8443", "421 "},
			{"GET", "https://other.example.com", "api.example.com", "200 api.example.com[mine too]"},
			{"GET", "https://api.example.com:8443", "", "200 api.example.com:8443[mine too]"},
			{"GET", "http://api.example.com", "", "200 api.example.com[mine too]"},
			{"GET", "http://api.example.com", HostName, "0 "},
			{"GET", "https://impostor.test", "", "0 "},
			{"TRACE", "https://api.example.com", "", "405 "},
			{"GET", "http://" + HostName, "", "200 " + HostName + "[secret]"},
			{"GET", "http://" + HostName, "api.example.com", "421 "},
		} {
			if got := in.ask(client, c[0], c[1], c[2]); got != c[3] {
				t.Errorf("%q: got %q", c, got)
			}
		}
		records := in.world.records(t)
		if !slices.ContainsFunc(records, func(r record) bool { return r.Name == "impostor.test" && strings.Contains(r.Reason, "certificate") }) ||
			strings.Contains(fmt.Sprint(records), "secret") {
			t.Errorf("the audit log is %v", records)
		}
	})
}

func TestRulesChangeUnderOpenConnections(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		in := newInjected(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Key") == "last" {
				w.Header().Set("Connection", "close")
			}
		})
		client := in.client(http2)
		expect := func(want string) {
			t.Helper()
			got := in.ask(client, "GET", "https://api.example.com", "")
			if got == "0 " { // the reset crossed the request
				got = in.ask(client, "GET", "https://api.example.com", "")
			}
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		expect("200 api.example.com[mine too]")
		for _, value := range []string{"first", "last", "redialled"} {
			in.set(value, "*.example.com")
			expect("200 api.example.com[" + value + "]")
		}
		in.set("", "api.example.com")
		expect("503 ")
		in.set("")
		expect("200 api.example.com[mine too]")
		in.set("again", "api.example.com")
		if err := in.control.SetPolicy(Policy{}); err != nil || len(in.authorities) != 1 {
			t.Errorf("%v, with %d CAs", err, len(in.authorities))
		}
		expect("0 ")
	})
}

func TestInjectedRequestsStreamBothWays(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		in := newInjected(t, func(w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			_ = control.EnableFullDuplex()
			w.Header().Set("Trailer", "Asked")
			_ = control.Flush()
			for lines := bufio.NewScanner(r.Body); lines.Scan(); _ = control.Flush() {
				fmt.Fprintln(w, lines.Text())
			}
			w.Header().Set("Asked", r.Proto+" "+r.RequestURI)
		})
		in.set("secret", "api.example.com")
		body, send := io.Pipe()
		go fmt.Fprintln(send, "one")
		reply, err := in.client(http2).Post("https://api.example.com/a%2Fb//c?x=1;y", "", body)
		if err != nil {
			t.Fatal(err)
		}
		defer reply.Body.Close()
		lines := bufio.NewReader(reply.Body)
		first, _ := lines.ReadString('\n')
		fmt.Fprintln(send, "two")
		send.Close()
		rest, err := io.ReadAll(lines)
		want := "one\ntwo\n" + map[bool]string{false: "HTTP/1.1", true: "HTTP/2.0"}[http2] + " /a%2Fb//c?x=1;y"
		if got := first + string(rest) + reply.Trailer.Get("Asked"); got != want || err != nil {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func TestAnInjectedUpgradeAndACutReply(t *testing.T) {
	in := newInjected(t, func(w http.ResponseWriter, r *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		if r.URL.Path == "/cut" {
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
			return
		}
		fmt.Fprint(conn, "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.CopyN(conn, conn, 4)
	})
	in.set("secret", "api.example.com")
	request, _ := http.NewRequest(http.MethodGet, "https://api.example.com", nil)
	request.Header = http.Header{"Connection": {"Upgrade, Key"}, "Upgrade": {"websocket"}}
	reply, err := in.client(false).Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	fmt.Fprint(reply.Body.(io.Writer), "ping")
	if got, _ := io.ReadAll(reply.Body); string(got) != "ping" || in.seen[0] != "api.example.com[secret]" {
		t.Errorf("got %q, after %q", got, in.seen)
	}
	cut, err := in.client(false).Get("https://api.example.com/cut")
	if err == nil {
		_, err = io.ReadAll(cut.Body)
		cut.Body.Close()
	}
	if err == nil {
		t.Error("a cut reply passed for a whole one")
	}
}
