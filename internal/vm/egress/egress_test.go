package egress

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/net/dns/dnsmessage"
	"gvisor.dev/gvisor/pkg/tcpip"
)

func allow(entries ...string) Policy { return Policy{Allow: entries} }

func echoWorld() *world {
	return &world{
		names: map[string][]string{
			"api.example.com":    {"203.0.113.10"},
			"other.example.com":  {"203.0.113.10"},
			"mirror.example.com": {"10.1.2.3"},
			"rebind.example.com": {"169.254.169.254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe"},
			"mixed.example.com":  {"169.254.169.254", "203.0.113.11"},
			"self.example.com":   {"127.0.0.1"},
			"six.example.com":    {"2001:db8::1"},
		},
		servers: map[string]func(net.Conn){"*": echo},
	}
}

func TestWhatTheHostDials(t *testing.T) {
	for _, c := range []struct {
		name    string
		policy  Policy
		address string
		dialled string // empty: refused
	}{
		{"nothing by default", Policy{}, "203.0.113.10:443", ""},
		{"nor the host", Policy{}, "192.0.2.254:8080", ""},
		{"name", allow("api.example.com"), "api.example.com:22", "203.0.113.10:22"},
		{"name, other port", allow("api.example.com:443"), "api.example.com:22", ""},
		{"name, other address", allow("api.example.com"), "203.0.113.99:22", ""},
		{"address kept from before the snapshot", allow("api.example.com"), "203.0.113.10:22", "203.0.113.10:22"},
		{"wildcard, address never looked up", allow("*.example.com"), "203.0.113.10:22", ""},
		{"range", allow("203.0.113.0/24:22"), "203.0.113.99:22", "203.0.113.99:22"},
		{"name of a private address", allow("*.example.com"), "mirror.example.com:22", ""},
		{"with its entry", allow("*.example.com", "10.1.0.0/16"), "mirror.example.com:22", "10.1.2.3:22"},
		{"with its entry for another port", allow("*.example.com", "10.1.2.3:80"), "mirror.example.com:22", ""},
		{"name of a metadata address", allow("*.example.com", "0.0.0.0/0", "::/0"), "rebind.example.com:80", ""},
		{"name of a metadata address and another", allow("*.example.com"), "mixed.example.com:22", "203.0.113.11:22"},
		{"name of the loopback", allow("*.example.com"), "self.example.com:22", ""},
		{"with the loopback's entry", allow("*.example.com", HostName+":22"), "self.example.com:22", "127.0.0.1:22"},
		{"IPv6 only", allow("*.example.com"), "six.example.com:22", "[2001:db8::1]:22"},
		{"host by name", allow(HostName + ":8080"), HostName + ":8080", "127.0.0.1:8080"},
		{"host by /etc/hosts", allow(HostName + ":8080"), "192.0.2.254:8080", "127.0.0.1:8080"},
		{"host, other port", allow(HostName + ":8080"), "192.0.2.254:8081", ""},
		{"build", Policy{Public: true}, "api.example.com:80", "203.0.113.10:80"},
		{"build, private mirror", Policy{Public: true}, "mirror.example.com:80", "10.1.2.3:80"},
		{"build, metadata", Policy{Public: true}, "169.254.169.254:80", ""},
		{"build, host", Policy{Public: true}, "192.0.2.254:80", ""},
		{"build, name of the loopback", Policy{Public: true}, "self.example.com:80", ""},
		{"build, gateway", Policy{Public: true}, "192.0.2.1:80", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := echoWorld()
			_, err := newGuest(t, w.config(c.policy)).dial(c.address)
			_, dials := w.asked()
			if got := strings.Join(dials, " "); got != c.dialled || (err == nil) != (c.dialled != "") {
				t.Errorf("dialled %q with error %v, want %q", got, err, c.dialled)
			}
		})
	}
}

func TestNamesThatAreNotAllowedNeverReachTheResolver(t *testing.T) {
	w := echoWorld()
	guest := newGuest(t, w.config(allow("api.example.com", "gone.example.com", "0.0.0.0/0")))
	for name, want := range map[string]dnsmessage.RCode{
		"API.Example.com":        dnsmessage.RCodeSuccess,
		"gone.example.com":       dnsmessage.RCodeNameError,
		"leak.api.example.com":   dnsmessage.RCodeRefused,
		"other.example.com":      dnsmessage.RCodeRefused,
		"api.example.com\x00.io": dnsmessage.RCodeRefused,
		HostName:                 dnsmessage.RCodeRefused,
	} {
		if _, code := guest.resolve(name); code != want {
			t.Errorf("%q: %v, want %v", name, code, want)
		}
	}
	lookups, _ := w.asked()
	if slices.Sort(lookups); !slices.Equal(lookups, []string{"api.example.com", "gone.example.com"}) {
		t.Errorf("the resolver was asked for %q", lookups)
	}
}

func TestUDPIsRefusedAtOnce(t *testing.T) {
	w := echoWorld()
	guest := newGuest(t, w.config(Policy{Public: true}))
	conn := guest.udp("203.0.113.10:53")
	_, _ = conn.Write(question("api.example.com", dnsmessage.TypeA))
	// gonet does not wake a reader for an error, so ask until it shows.
	for start := time.Now(); ; {
		_ = conn.SetReadDeadline(time.Now().Add(5 * time.Millisecond))
		_, err := conn.Read(make([]byte, 512))
		if err != nil && strings.Contains(err.Error(), (&tcpip.ErrConnectionRefused{}).String()) {
			break
		}
		if err == nil || time.Since(start) > patience {
			t.Fatalf("read: %v, want a refusal", err)
		}
	}
	if got := w.records(t); len(got) != 1 || got[0].Decision != "deny" || got[0].subject != (subject{"udp", "", "203.0.113.10", 53}) {
		t.Errorf("audit log: %+v", got)
	}
}

func TestLargeTransferWithHalfClose(t *testing.T) {
	data := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	reply, err := newGuest(t, echoWorld().config(allow("203.0.113.10"))).exchange("203.0.113.10:7", string(data))
	if err != nil || reply != string(data) {
		t.Fatalf("got %d of %d bytes back, equal %v: %v", len(reply), len(data), reply == string(data), err)
	}
}

func TestNextAddressIsTriedWhenOneRefuses(t *testing.T) {
	w := &world{servers: map[string]func(net.Conn){"[::1]:80": echo}}
	guest := newGuest(t, w.config(allow(HostName+":80", HostName+":81")))
	if reply, err := guest.exchange(HostName+":80", "hi"); reply != "hi" {
		t.Errorf("a server on ::1 alone replied %q, %v", reply, err)
	}
	if _, err := guest.dial(HostName + ":81"); err == nil {
		t.Error("connected to a port where nothing listens")
	}
}

func TestConnectionsAreBoundedAndSlotsComeBack(t *testing.T) {
	w := echoWorld()
	guest := newGuest(t, w.config(allow("203.0.113.10")))
	var open []net.Conn
	for range maxConnections {
		open = append(open, guest.mustDial("203.0.113.10:7"))
	}
	if _, err := guest.dial("203.0.113.10:7"); err == nil {
		t.Fatal("a connection past the limit was accepted")
	}
	for _, conn := range open {
		conn.Close()
	}
	for start, reopened := time.Now(), 0; reopened < maxConnections; {
		if _, err := guest.dial("203.0.113.10:7"); err == nil {
			reopened++
		} else if time.Since(start) > patience {
			t.Fatalf("only %d slots came back", reopened)
		}
	}
}

func TestSlotsComeBackWhenTheServerClosesFirst(t *testing.T) {
	w := &world{servers: map[string]func(net.Conn){"*": func(conn net.Conn) { _, _ = io.WriteString(conn, "bye") }}}
	guest := newGuest(t, w.config(allow("203.0.113.10")))
	for range maxConnections + 100 {
		conn := guest.mustDial("203.0.113.10:7")
		if reply, err := io.ReadAll(conn); string(reply) != "bye" {
			t.Fatalf("got %q, %v", reply, err)
		}
		conn.Close()
	}
}

func TestEndOfServeClosesConnectionsToSilentServers(t *testing.T) {
	release, ended := make(chan struct{}), make(chan error)
	w := &world{servers: map[string]func(net.Conn){"*": func(conn net.Conn) {
		<-release
		_, err := conn.Write([]byte("late"))
		ended <- err
	}}}
	guest := newGuest(t, w.config(allow("203.0.113.10")))
	_, _ = guest.mustDial("203.0.113.10:7").Write([]byte("never read"))
	guest.stop()
	close(release)
	if err := <-ended; err == nil {
		t.Error("the server's connection outlived Serve")
	}
}

func TestAuditLog(t *testing.T) {
	w := echoWorld()
	guest := newGuest(t, w.config(allow("*.example.com:22")))
	guest.mustDial("api.example.com:22")
	for _, address := range []string{"203.0.113.10:25", "example.org:22"} {
		_, _ = guest.dial(address)
	}
	want := []record{
		{Decision: "allow", subject: subject{Protocol: "dns", Name: "api.example.com"}, Reason: "*.example.com:22"},
		{Decision: "allow", subject: subject{"tcp", "api.example.com", "203.0.113.10", 22}, Reason: "*.example.com:22"},
		{Decision: "deny", subject: subject{"tcp", "api.example.com", "203.0.113.10", 25}, Reason: "not on the allowlist"},
		{Decision: "deny", subject: subject{Protocol: "dns", Name: "example.org"}, Reason: "not on the allowlist"},
	}
	for i := range want {
		want[i].Version, want[i].Sandbox, want[i].Time = 1, "box", time.Now()
	}
	if diff := cmp.Diff(want, w.records(t), cmp.AllowUnexported(record{}), cmpopts.EquateApproxTime(time.Minute)); diff != "" {
		t.Error(diff)
	}
}

func TestServeRefusesBadInput(t *testing.T) {
	for want, c := range map[string]struct {
		policy Policy
		frames []byte
	}{
		"is a URL":     {policy: allow("https://example.com")},
		"the limit is": {frames: []byte{0xff, 0xff}},
	} {
		link := struct {
			io.ReadCloser
			io.Writer
		}{io.NopCloser(bytes.NewReader(c.frames)), io.Discard}
		if err := Serve(t.Context(), link, echoWorld().config(c.policy)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestDialObeysThePolicy(t *testing.T) {
	w := echoWorld()
	config := w.config(Policy{Public: true, Allow: []string{HostName + ":8080"}})
	for _, address := range []string{"169.254.169.254:80", "[::ffff:169.254.169.254]:80", "2852039166:80", "rebind.example.com:80", "127.0.0.1:22", "localhost:22", HostName + ":0"} {
		if _, err := Dial(context.Background(), config, address); !errors.Is(err, ErrDenied) {
			t.Errorf("%s: %v, want a refusal", address, err)
		}
	}
	for _, address := range []string{"api.example.com:443", HostName + ":8080"} {
		conn, err := Dial(context.Background(), config, address)
		if err != nil {
			t.Fatal(err)
		}
		conn.Close()
	}
	if _, dials := w.asked(); !slices.Equal(dials, []string{"203.0.113.10:443", "127.0.0.1:8080"}) {
		t.Errorf("dialled %q", dials)
	}
}
