package egress

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	maxBindings = 16384 // pairs of name and address remembered; the oldest go first
	maxAnswers  = 8     // addresses of each family kept for a name; they fit a 512-byte reply
)

// route is where the host connects on behalf of a name.
type route struct {
	name string // empty for a bare address
	// targets is empty when only a proxy can resolve the name.
	targets []netip.Addr
}

func hostRoute() route {
	return route{HostName, []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}}
}

// nameTable remembers which addresses the guest was given for which names.
// Entries outlive their TTL, since programs keep addresses for longer.
type nameTable struct {
	mu     sync.Mutex
	routes map[netip.Addr][]route // newest first
	order  []binding              // oldest first
}

type binding struct {
	addr netip.Addr
	name string
}

// routesTo returns the names behind an address that the guest connects to.
func (t *nameTable) routesTo(addr netip.Addr) []route {
	if addr == netip.AddrFrom4(wire.HostIP) {
		return []route{hostRoute()}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.routes[addr])
}

// publish records r and returns the addresses to give the guest: the real ones
// where it can use them, else one stand-in. The guest speaks only IPv4, has its
// own loopback, and must tell us the name when a proxy is to be asked for it.
func (t *nameTable) publish(r route, proxied bool) []netip.Addr {
	if r.name == HostName {
		return []netip.Addr{netip.AddrFrom4(wire.HostIP)}
	}
	var usable, others []netip.Addr
	for _, addr := range r.targets {
		if addr.Is4() && !addr.IsLoopback() && !proxied {
			usable = append(usable, addr)
		} else {
			others = append(others, addr)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, addr := range usable {
		t.bind(addr, route{r.name, append([]netip.Addr{addr}, others...)})
	}
	if len(usable) == 0 {
		usable = append(usable, t.standIn(r.name))
		t.bind(usable[0], r)
	}
	return usable
}

// standIn picks an address in 198.18.0.0/15 that no other name has. It follows
// from the name, so that one cached before a snapshot is still right after it.
func (t *nameTable) standIn(name string) netip.Addr {
	for n := crc32.ChecksumIEEE([]byte(name)); ; n++ {
		addr := netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, 198<<24|18<<16|n%(1<<17))))
		if !slices.ContainsFunc(t.routes[addr], func(r route) bool { return r.name != name }) {
			return addr
		}
	}
}

func (t *nameTable) bind(addr netip.Addr, r route) {
	if t.routes == nil {
		t.routes = map[netip.Addr][]route{}
	}
	if t.unbind(binding{addr, r.name}) {
		i := slices.Index(t.order, binding{addr, r.name})
		t.order = slices.Delete(t.order, i, i+1)
	}
	t.routes[addr] = slices.Insert(t.routes[addr], 0, r)
	t.order = append(t.order, binding{addr, r.name})
	if len(t.order) > maxBindings {
		t.unbind(t.order[0])
		t.order = t.order[1:]
	}
}

func (t *nameTable) unbind(b binding) (found bool) {
	before := t.routes[b.addr]
	after := slices.DeleteFunc(before, func(r route) bool { return r.name == b.name })
	if t.routes[b.addr] = after; len(after) == 0 {
		delete(t.routes, b.addr)
	}
	return len(after) < len(before)
}
