package sandbox

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"
)

// Port is a TCP listener on the host that leads to a port in the guest.
type Port struct {
	// Address is HOST:PORT on the host. The default host is 127.0.0.1; with port
	// 0, or no Address, any free port is taken.
	Address string `json:"address,omitempty"`
	Guest   int    `json:"guest"`
}

// ParsePort reads [HOST:]PORT:PORT, or one PORT that serves for both sides.
func ParsePort(s string) (Port, error) {
	text := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(s)), "/tcp")
	address, guest := text, text
	if i := strings.LastIndexByte(text, ':'); i >= 0 {
		address, guest = text[:i], text[i+1:]
	}
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	n, err := strconv.Atoi(guest)
	if err != nil {
		return Port{}, fmt.Errorf("%w: port %q: write [HOST:]PORT:PORT, like 8080:80; only TCP is forwarded", ErrInvalidOption, s)
	}
	return Port{Address: address, Guest: n}.Bind()
}

// Bind checks the port, and fills in its defaults.
func (p Port) Bind() (Port, error) {
	host, port, err := net.SplitHostPort(cmp.Or(p.Address, ":0"))
	if err == nil {
		_, err = strconv.ParseUint(cmp.Or(port, "0"), 10, 16)
	}
	if err != nil || strings.ContainsFunc(host, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return p, fmt.Errorf("%w: %q is not an address to listen on: write it like 127.0.0.1:8080 or [::1]:8080", ErrInvalidOption, p.Address)
	}
	if p.Guest < 1 || p.Guest > 65535 {
		return p, fmt.Errorf("%w: the guest's port %d is not between 1 and 65535", ErrInvalidOption, p.Guest)
	}
	p.Address = net.JoinHostPort(cmp.Or(host, "127.0.0.1"), cmp.Or(port, "0"))
	return p, nil
}
