package egress

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// webProxy tunnels only to ports 443 and 22, to a server that greets and then
// echoes. To a plain request it replies with what it was asked.
func webProxy(conn net.Conn) {
	in := bufio.NewReader(conn)
	for {
		request, err := http.ReadRequest(in)
		switch {
		case err != nil:
			return
		case request.Header.Get("Proxy-Authorization") != "Basic dXNlcjpwYXNz":
			fmt.Fprint(conn, "HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
		case request.Method != http.MethodConnect:
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(request.RequestURI), request.RequestURI)
		case request.URL.Port() != "443" && request.URL.Port() != "22":
			fmt.Fprint(conn, "HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
		default:
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s;", request.Host)
			_, _ = io.Copy(conn, in)
			return
		}
	}
}

// proxyWorld has a host that resolves only a few inside names.
func proxyWorld() *world {
	return &world{
		proxy:   "http://user:pass@proxy.example:3128",
		names:   map[string][]string{"inside.example.com": {"10.0.0.5"}, "mixed.example.com": {"203.0.113.11", "169.254.169.254"}},
		servers: map[string]func(net.Conn){"proxy.example:3128": webProxy, "127.0.0.1:8080": echo},
	}
}

func fetch(t *testing.T, client *http.Client, url string) string {
	t.Helper()
	reply, err := client.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return string(body)
}

func TestProxyServesNamesThatTheHostCannotResolve(t *testing.T) {
	for _, policy := range []Policy{{Public: true}, allow("*.example.com")} {
		w := proxyWorld()
		guest := newGuest(t, w.config(policy))
		client := guest.client()
		for _, url := range []string{"http://a.example.com/x?y=1", "http://a.example.com/again", "http://b.example.com:8080/"} {
			if got := fetch(t, client, url); got != url {
				t.Errorf("the proxy was asked for %q, want %q", got, url)
			}
		}
		hello := clientHello("c.example.com")
		if got, err := guest.exchange("c.example.com:443", hello); got != "c.example.com:443;"+hello {
			t.Errorf("tunnel: %.40q, %v", got, err)
		}
		if _, dials := w.asked(); !slices.Equal(slices.Compact(dials), []string{"proxy.example:3128"}) {
			t.Errorf("dialled %q", dials)
		}
	}
}

func TestProxyIsNoWayRoundThePolicy(t *testing.T) {
	w := proxyWorld()
	guest := newGuest(t, w.config(allow("*", HostName+":8080")))
	for _, host := range []string{"inside.example.com", "mixed.example.com", "metadata.google.internal", "localhost", "intranet", "2852039166", "169.254.169.254"} {
		if _, err := guest.dial(host + ":80"); err == nil {
			t.Errorf("connected to %s", host)
		}
	}
	guest.mustDial(HostName + ":8080")
	if _, dials := w.asked(); !slices.Equal(dials, []string{"127.0.0.1:8080"}) {
		t.Errorf("dialled %q", dials)
	}

	build := newGuest(t, w.config(Policy{Public: true}))
	if got, _ := build.exchange("a.example.com:80", get("169.254.169.254")); !strings.HasSuffix(got, "http://a.example.com/a?b=%2f") {
		t.Errorf("a build's Host header steered the proxy: %q", got)
	}
	if got, err := build.exchange("a.example.com:80", "TRACE / HTTP/1.1\r\nHost: a.example.com\r\n\r\n"); err == nil {
		t.Errorf("TRACE went to the proxy with its credentials: %q", got)
	}
}

func TestSOCKSProxy(t *testing.T) {
	const name = "a.example.com"
	w := &world{proxy: "socks5://proxy.example:1080", servers: map[string]func(net.Conn){"proxy.example:1080": func(conn net.Conn) {
		greeting, request := make([]byte, 3), make([]byte, 5+len(name)+2)
		_, _ = io.ReadFull(conn, greeting)
		_, _ = conn.Write([]byte{5, 0})
		_, _ = io.ReadFull(conn, request)
		_, _ = conn.Write(append([]byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0}, request[5:5+len(name)]...))
		echo(conn)
	}}}
	if got, err := newGuest(t, w.config(allow(name))).exchange(name+":22", ";hi"); got != name+";hi" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestDialUsesTheProxy(t *testing.T) {
	config := proxyWorld().config(Policy{Public: true})
	transport := &http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return Dial(ctx, config, address) }}
	defer transport.CloseIdleConnections()
	const url = "http://a.example.com/file.tar"
	if got := fetch(t, &http.Client{Transport: transport}, url); got != url {
		t.Errorf("the proxy was asked for %q", got)
	}
}
