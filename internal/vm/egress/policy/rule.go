package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// rule is one entry of an allowlist: a name or a range, and maybe a port.
type rule struct {
	text   string
	name   string // "example.com", "*.example.com" or "*"
	prefix netip.Prefix
	port   uint16 // 0: every port
}

func (r rule) matchesPort(port uint16) bool {
	return r.port == 0 || port == AnyPort || r.port == port
}

func (r rule) matchesName(name string) bool {
	if suffix, ok := strings.CutPrefix(r.name, "*"); ok {
		return name != "" && strings.HasSuffix(name, suffix)
	}
	return name != "" && r.name == name
}

func parseRule(text string) (r rule, err error) {
	r.text = strings.TrimSpace(text)
	if strings.Contains(r.text, "://") {
		return rule{}, errors.New("it is a URL: write HOST or HOST:PORT")
	}
	host, port, hasPort := splitPort(r.text)
	if hasPort {
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil || n == 0 {
			return rule{}, fmt.Errorf("%q is not a port: write a number from 1 to 65535", port)
		}
		r.port = uint16(n)
	}
	if prefix, ok := parsePrefix(host); ok {
		r.prefix = prefix
		return r, checkPrefix(prefix)
	}
	if r.name, err = parsePattern(host); err != nil {
		return rule{}, err
	}
	if r.name == HostName && r.port == 0 {
		return rule{}, errors.New("the host's loopback opens one port at a time: write " + HostName + ":PORT")
	}
	return r, nil
}

// splitPort takes [::1]:80, [fd00::]/8:80, fd00::/8:80, and a bare fd00::1 too.
func splitPort(text string) (host, port string, hasPort bool) {
	host = text
	if i := strings.LastIndexByte(text, ':'); i >= 0 && i > strings.LastIndexAny(text, "]/") {
		if strings.Count(text, ":") == 1 || strings.ContainsAny(text, "]/") {
			host, port, hasPort = text[:i], text[i+1:], true
		}
	}
	if inner, ok := strings.CutPrefix(host, "["); ok && strings.Contains(inner, "]") {
		host = strings.Replace(inner, "]", "", 1)
	}
	return host, port, hasPort
}

func parsePrefix(host string) (netip.Prefix, bool) {
	prefix, err := netip.ParsePrefix(host)
	if addr, addrErr := netip.ParseAddr(host); addrErr == nil {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	if addr := prefix.Addr(); addr.Is4In6() && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(addr.Unmap(), prefix.Bits()-96)
	}
	return prefix.Masked(), err == nil
}

var (
	errLoopback  = errors.New("in a sandbox that is the sandbox itself: write " + HostName + ":PORT for the host's loopback")
	errForbidden = errors.New("link-local, metadata, multicast and reserved addresses can never be allowed")
)

// checkPrefix refuses a range of which no address could ever be reached.
func checkPrefix(prefix netip.Prefix) error {
	special := classify(prefix.Addr())
	switch {
	case special.class == public || prefix.Bits() < special.prefix.Bits():
		return nil
	case special.class == loopback:
		return errLoopback
	case special.class == forbidden:
		return errForbidden
	}
	return nil
}

func parsePattern(host string) (string, error) {
	if host == "*" {
		return host, nil
	}
	rest, wild := strings.CutPrefix(host, "*.")
	if ascii, err := idna.Lookup.ToASCII(rest); err == nil {
		rest = ascii
	}
	name, ok := CanonicalName(rest)
	switch {
	case !ok:
		return "", errors.New("write HOST, *.SUFFIX, an address or a range such as 10.1.0.0/16, each with an optional :PORT")
	case isLocalhost(name):
		return "", errLoopback
	case wild:
		return "*." + name, nil
	case forbiddenName(name):
		return "", errForbidden
	}
	return name, nil
}

// ParseName reads NAME or *.SUFFIX, with an optional :PORT, as an allowlist's entry is read.
func ParseName(text string) (name string, port uint16, err error) {
	r, err := parseRule(text)
	if err == nil && (r.name == "" || r.name == "*") {
		err = errors.New("write a server's name, or *.SUFFIX")
	}
	return r.name, r.port, err
}
