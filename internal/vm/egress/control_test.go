package egress

import (
	"io"
	"net"
	"strings"
	"testing"
)

// echoes reports whether a connection still carries text both ways.
func echoes(conn net.Conn, text string) bool {
	_, _ = io.WriteString(conn, text)
	_, err := io.ReadFull(conn, make([]byte, len(text)))
	return err == nil
}

func TestANewPolicyClosesWhatItForbids(t *testing.T) {
	const api, other, addr = "api.example.com", "other.example.com", "203.0.113.10"
	for _, c := range []struct {
		name          string
		before, after Policy
		to, first     string
		stays         bool
	}{
		{"name revoked", allow(api, other), allow(other), api + ":22", "\x00", false},
		{"another revoked", allow(api, "six.example.com"), allow(api), api + ":22", "\x00", true},
		{"port revoked", allow(api), allow(api + ":443"), api + ":22", "\x00", false},
		{"address revoked", allow(addr), Policy{}, addr + ":22", "\x00", false},
		{"address replaced by a range", allow(addr), allow("203.0.113.0/24"), addr + ":22", "\x00", true},
		{"unchecked traffic left with a name", allow(api, addr), allow(api), api + ":443", "\x00", false},
		{"the TLS name revoked", allow(api, other), allow(api), api + ":443", clientHello(other), false},
		{"all but the TLS name revoked", allow(api, other), allow(other), api + ":443", clientHello(other), true},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := echoWorld()
			config := w.config(c.before)
			config.Control = new(Control)
			guest := newGuest(t, config)
			guest.resolve(other)
			conn := guest.mustDial(c.to)
			if !echoes(conn, c.first) {
				t.Fatal("the connection never worked")
			}
			if err := config.Control.SetPolicy(c.after); err != nil {
				t.Fatal(err)
			}
			if c.stays {
				if !echoes(conn, "more") {
					t.Error("the connection was closed")
				}
				return
			}
			if _, err := conn.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), "reset") {
				t.Errorf("got %v, want a reset", err)
			}
			if records := w.records(t); !strings.Contains(records[len(records)-1].Reason, "change of policy") {
				t.Errorf("the log ends with %+v", records[len(records)-1])
			}
		})
	}
}

func TestAPolicySetBeforeTheFirstFrameHoldsAndTrafficIsCounted(t *testing.T) {
	config := echoWorld().config(Policy{})
	config.Control = new(Control)
	guest := newGuest(t, config)
	if config.Control.SetPolicy(allow("api.example.com")) != nil || config.Control.SetPolicy(allow("a b")) == nil {
		t.Fatal("want the first policy taken, and the second refused")
	}
	const size = 100_000
	if reply, err := guest.exchange("api.example.com:22", strings.Repeat("\x00", size)); len(reply) != size {
		t.Fatalf("%d bytes came back: %v", len(reply), err)
	}
	guest.stop()
	if received, sent := config.Control.Traffic(); min(received, sent) < size || max(received, sent) > 3*size {
		t.Errorf("received %d and sent %d, of %d each way", received, sent, size)
	}
}
