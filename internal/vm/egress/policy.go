package egress

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// HostName is how a guest names the host's loopback.
const HostName = wire.HostName

const maxRules = 4096

// Policy says what a guest may reach. The zero Policy allows nothing.
type Policy struct {
	// Allow holds entries of the forms HOST, *.SUFFIX, *, ADDRESS and CIDR,
	// each with an optional :PORT.
	Allow []string `json:"allow,omitempty"`
	// Public is for builds. It opens every name and address beyond this host's
	// loopback, private ranges included, since package mirrors often live there.
	Public bool `json:"public,omitempty"`
}

// Validate reports the first entry that is malformed or could never match.
func (p Policy) Validate() error {
	_, err := p.compile()
	return err
}

// ruleSet is a Policy ready to be asked.
type ruleSet struct {
	rules  []rule
	public bool
	own    []netip.Addr // the host's addresses, which count as private
}

func (p Policy) compile() (*ruleSet, error) {
	if len(p.Allow) > maxRules {
		return nil, fmt.Errorf("the allowlist has %d entries, and the limit is %d: use *.SUFFIX or ranges", len(p.Allow), maxRules)
	}
	set := &ruleSet{public: p.Public}
	for _, text := range p.Allow {
		r, err := parseRule(text)
		if err != nil {
			return nil, fmt.Errorf("allowlist entry %q: %w", text, err)
		}
		set.rules = append(set.rules, r)
	}
	return set, nil
}

// anyPort asks whether some port of a destination is open, as a look-up does.
const anyPort = 0

// destination is what a guest asks for.
type destination struct {
	name string     // empty when our resolver gave the address for no name
	addr netip.Addr // invalid before a look-up, or when only a proxy can make one
	port uint16
}

type verdict struct {
	allowed bool
	// byName means that only the name opens the address, so the traffic must
	// be for that name too.
	byName bool
	// reason is the entry that allows, or why none does.
	reason string
}

func deny(reason string) verdict { return verdict{reason: reason} }

// decide is the whole policy: every look-up and connection passes through it.
func (s *ruleSet) decide(d destination) verdict {
	special := classify(d.addr)
	if special.class == public && slices.Contains(s.own, plain(d.addr)) {
		special = addressRange{netip.PrefixFrom(plain(d.addr), plain(d.addr).BitLen()), private}
	}
	switch {
	case special.class == forbidden || forbiddenName(d.name):
		return deny("link-local, metadata and reserved addresses are always refused")
	case isLocalhost(d.name):
		return deny("the host's loopback is called " + HostName)
	case special.class == loopback || d.name == HostName:
		return s.first(d.port, "the host's loopback needs an entry "+HostName+":PORT", func(r rule) bool { return r.name == HostName })
	case s.public:
		return verdict{allowed: true, reason: "builds may reach the outside"}
	case special.class == private:
		// A wider range, such as 0.0.0.0/0, is no explicit entry.
		return s.first(d.port, "a private address, or one of the host's, needs an entry of its own", func(r rule) bool {
			return r.prefix.Contains(plain(d.addr)) && r.prefix.Bits() >= special.prefix.Bits()
		})
	}
	if v := s.first(d.port, "", func(r rule) bool { return r.prefix.Contains(plain(d.addr)) }); v.allowed {
		return v
	}
	v := s.first(d.port, "not on the allowlist", func(r rule) bool { return r.matchesName(d.name) })
	v.byName = true
	return v
}

func (s *ruleSet) first(port uint16, otherwise string, matches func(rule) bool) verdict {
	for _, r := range s.rules {
		if r.matchesPort(port) && matches(r) {
			return verdict{allowed: true, reason: r.text}
		}
	}
	return deny(otherwise)
}
