package policy

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
)

// class says what it takes to reach an address.
type class int

const (
	public    class = iota // any entry that covers it
	private                // an entry for the range itself, or a build
	loopback               // host.sbx.internal:PORT
	forbidden              // nothing opens it
)

type addressRange struct {
	prefix netip.Prefix
	class  class
}

// specialRanges is searched in order, since some metadata services sit inside
// private ranges.
var specialRanges = sync.OnceValue(func() (ranges []addressRange) {
	add := func(c class, prefixes ...string) {
		for _, p := range prefixes {
			ranges = append(ranges, addressRange{netip.MustParsePrefix(p), c})
		}
	}
	add(loopback, "127.0.0.0/8", "::1/128")
	add(forbidden,
		"169.254.0.0/16", "fe80::/10", // link-local, where most clouds serve metadata
		"100.100.100.200/32",            // Alibaba
		"168.63.129.16/32",              // Azure
		"192.0.0.0/24",                  // protocol assignments; Oracle
		"192.0.2.0/24",                  // every sandbox's own link
		"fd00:ec2::/32", "fd20:ce::/32", // AWS, Google
		"fd00:c1::/32", "fd00:42::/32", "fd00:a9fe:a9fe::/48", // Oracle, Scaleway, Linode
		"0.0.0.0/8", "224.0.0.0/3", "ff00::/8", // this host, multicast, reserved
		"::/96", "::ffff:0:0:0/96", "64:ff9b:1::/48", "2001::/32", // other ways to spell IPv4
	)
	add(private, "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15", "fc00::/7", "fec0::/10")
	return ranges
})

// plain returns the IPv4 address that a mapped, NAT64 or 6to4 address leads to.
func plain(addr netip.Addr) netip.Addr {
	addr = addr.Unmap().WithZone("")
	if addr.Is6() {
		switch b := addr.As16(); {
		case [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b}:
			return netip.AddrFrom4([4]byte(b[12:]))
		case b[0] == 0x20 && b[1] == 0x02:
			return netip.AddrFrom4([4]byte(b[2:6]))
		}
	}
	return addr
}

// classify returns addr's class, and the special range that gives it one.
func classify(addr netip.Addr) addressRange {
	inner := plain(addr)
	for _, r := range specialRanges() {
		if r.prefix.Contains(inner) {
			if r.class == loopback && !addr.IsLoopback() {
				r.class = forbidden // a translator's loopback, not ours
			}
			return r
		}
	}
	return addressRange{class: public}
}

// Forbidden reports whether no policy can open addr.
func Forbidden(addr netip.Addr) bool { return classify(addr).class == forbidden }

// forbiddenName reports names of metadata services, which a proxy might
// resolve where this host cannot.
func forbiddenName(name string) bool {
	first, _, _ := strings.Cut(name, ".")
	return slices.Contains([]string{"metadata", "metadata.google.internal", "metadata.goog", "metadata.tencentyun.com"}, name) ||
		first == "instance-data"
}

func isLocalhost(name string) bool {
	return name == "localhost" || strings.HasSuffix(name, ".localhost")
}

// CanonicalName returns name in lower case with no final dot, if it is a host
// name. It refuses whatever a resolver or a proxy might read as an address,
// such as 2852039166 or 0xa9.0xfe.0xa9.0xfe.
func CanonicalName(name string) (string, bool) {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	name = strings.TrimSuffix(name, ".")
	if len(name) > 253 || strings.Trim(name, allowed) != "" {
		return "", false
	}
	name = strings.ToLower(name)
	var last string
	for last = range strings.SplitSeq(name, ".") {
		if last == "" || len(last) > 63 {
			return "", false
		}
	}
	if strings.Trim(last, "0123456789") == "" || strings.HasPrefix(last, "0x") {
		return "", false
	}
	return name, true
}

// ownAddresses lists this host's addresses, where its servers and the ports
// that other sandboxes publish may listen.
func ownAddresses() (own []netip.Addr) {
	addrs, _ := net.InterfaceAddrs()
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own
}
