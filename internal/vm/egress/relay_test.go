package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

func clientHello(name string) string {
	near, far := net.Pipe()
	defer far.Close()
	go func() { _ = tls.Client(near, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()
	hello := make([]byte, maxHead)
	n, _ := far.Read(hello)
	return string(hello[:n])
}

// inSmallRecords cuts a ClientHello so that no record holds the whole name.
func inSmallRecords(hello string) string {
	var out strings.Builder
	for body := hello[5:]; body != ""; {
		n := min(len(body), 7)
		out.WriteString(hello[:3] + string([]byte{0, byte(n)}) + body[:n])
		body = body[n:]
	}
	return out.String()
}

func get(host string) string { return "GET /a?b=%2f HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }

// Two names share the address here, as on a CDN, and one is allowed.
func TestTrafficMustBeForTheAllowedName(t *testing.T) {
	const good, bad, same = "api.example.com", "other.example.com", "as sent"
	post := "POST / HTTP/1.1\r\nHost: " + good + "\r\n"
	chunks := "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
	for _, c := range []struct {
		name           string
		port           int
		sent, received string
		refusal        string // the protocol in the audit log
	}{
		{"TLS", 443, clientHello(good) + "more", same, ""},
		{"TLS in small records", 443, inSmallRecords(clientHello("API.example.com")), same, ""},
		{"TLS, other name", 443, clientHello(bad), "", "tls"},
		{"TLS, other name in small records", 8443, inSmallRecords(clientHello(bad)), "", "tls"},
		{"TLS, no name", 443, clientHello(""), "", "tls"},
		{"HTTP", 80, get(good) + get("API.example.com.:80"), same, ""},
		{"HTTP/1.0", 80, "GET / HTTP/1.0\r\nHost: " + good + "\r\n\r\n", same, ""},
		{"HTTP with bodies", 80, post + "Content-Length: 2\r\n\r\nhi" + post + chunks, same, ""},
		{"HTTP with two lengths", 80, post + "Content-Length: 2\r\n" + chunks, post + chunks, ""},
		{"HTTP, other host", 80, get(bad), "", "http"},
		{"HTTP, other host on another port", 8080, get(bad), "", "http"},
		{"HTTP, other host second", 80, get(good) + get(bad), get(good), "http"},
		{"HTTP, other host after a blank line", 8080, "\r\n" + get(bad), "", "http"},
		{"HTTP, other host in the URL", 80, "GET http://" + bad + "/ HTTP/1.1\r\nHost: " + good + "\r\n\r\n", "", "http"},
		{"HTTP, other host beside the URL", 80, "GET http://" + good + "/a?b=%2f HTTP/1.1\r\nHost: " + bad + "\r\n\r\n", get(good), ""},
		{"HTTP, two hosts", 80, get(good + "\r\nHost: " + bad), "", "http"},
		{"HTTP, no host", 80, "GET / HTTP/1.0\r\n\r\n", "", "http"},
		{"HTTP, endless head", 80, get(good + "\r\nX: " + strings.Repeat("x", 2*maxHead)), "", "http"},
		{"CONNECT", 80, "CONNECT " + good + ":80 HTTP/1.1\r\n\r\n", "", "http"},
		{"HTTP/2", 8080, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "", "http"},
		{"upgrade to HTTP/2", 80, get(good + "\r\nUpgrade: h2c"), get(good), ""},
		{"SSH", 22, "SSH-2.0-OpenSSH_9.2 Debian\r\n\x00\x01", same, ""},
		{"binary", 5432, "\x00\x00\x00\x08", same, ""},
		{"binary on a web port", 443, "\x00\x00\x00\x08", "", "tcp"},
	} {
		t.Run(c.name, func(t *testing.T) {
			received := make(chan []byte, 1)
			w := echoWorld()
			w.servers["*"] = func(conn net.Conn) {
				data, _ := io.ReadAll(conn)
				received <- data
			}
			_, err := newGuest(t, w.config(allow(good))).exchange(fmt.Sprint(good, ":", c.port), c.sent)
			if c.received == same {
				c.received = c.sent
			}
			if got := <-received; string(got) != c.received {
				t.Errorf("the server got %.200q, want %.200q", got, c.received)
			}
			records := w.records(t)
			last := records[len(records)-1]
			if refused := c.refusal != ""; refused != (err != nil) || refused != (last.Decision == "deny") || refused && last.Protocol != c.refusal {
				t.Errorf("error %v, last record %+v, want refusal %q", err, last, c.refusal)
			}
		})
	}
}

func TestAnAddressEntryNeedsNoName(t *testing.T) {
	sent := clientHello("other.example.com")
	guest := newGuest(t, echoWorld().config(allow("api.example.com", "203.0.113.10")))
	if reply, err := guest.exchange("api.example.com:443", sent); reply != sent {
		t.Errorf("got %d bytes, %v", len(reply), err)
	}
}

func TestAServerMaySpeakFirst(t *testing.T) {
	w := echoWorld()
	w.servers["*"] = func(conn net.Conn) {
		_, _ = io.WriteString(conn, "220\r\n")
		echo(conn)
	}
	conn := newGuest(t, w.config(allow("api.example.com"))).mustDial("api.example.com:25")
	lines := bufio.NewReader(conn)
	for _, want := range []string{"220\r\n", "EHLO box\r\n"} {
		if got, err := lines.ReadString('\n'); got != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
		_, _ = io.WriteString(conn, "EHLO box\r\n")
	}
}

func TestOnlyAnAcceptedUpgradeEndsTheChecks(t *testing.T) {
	for status, passes := range map[string]bool{"101 Switching Protocols": true, "200 OK": false} {
		rest := make(chan []byte, 1)
		w := echoWorld()
		w.servers["*"] = func(conn net.Conn) {
			in := bufio.NewReader(conn)
			_, _ = http.ReadRequest(in)
			_, _ = io.WriteString(conn, "HTTP/1.1 "+status+"\r\n\r\n")
			data, _ := io.ReadAll(in)
			rest <- data
		}
		upgrade := get("api.example.com\r\nConnection: Upgrade\r\nUpgrade: websocket")
		_, _ = newGuest(t, w.config(allow("api.example.com"))).exchange("api.example.com:80", upgrade+get("other.example.com"))
		if got := <-rest; bytes.Contains(got, []byte("other.example.com")) != passes {
			t.Errorf("after %s the server got %q", status, got)
		}
	}
}
