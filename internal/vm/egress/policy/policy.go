// Package policy decides what a guest may reach.
package policy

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
	// each with an optional :PORT, and those of Narrow.
	Allow []string `json:"allow,omitempty"`
	// Public is for builds. It opens every name and address beyond this host's
	// loopback, private ranges included, since package mirrors often live there.
	Public bool `json:"public,omitempty"`
}

// Validate reports the first entry that is malformed or could never match.
func (p Policy) Validate() error {
	_, err := p.parse()
	return err
}

// Rules is a Policy ready to be asked.
type Rules struct {
	rules, denied, spared []rule
	public                bool
	own                   []netip.Addr // the host's addresses, which count as private
}

// Compile reads the entries, and notes the host's addresses.
func (p Policy) Compile() (*Rules, error) {
	set, err := p.parse()
	if err == nil {
		set.own = ownAddresses()
	}
	return set, err
}

func (p Policy) parse() (*Rules, error) {
	if len(p.Allow) > maxRules {
		return nil, fmt.Errorf("the allowlist has %d entries, and the limit is %d: use *.SUFFIX or ranges", len(p.Allow), maxRules)
	}
	set := &Rules{public: p.Public}
	for _, text := range p.Allow {
		if err := set.add(text); err != nil {
			return nil, fmt.Errorf("allowlist entry %q: %w", text, err)
		}
	}
	return set, nil
}

// AnyPort asks whether some port of a destination is open, as a look-up does.
const AnyPort = 0

// Destination is what a guest asks for.
type Destination struct {
	Name string     // empty when our resolver gave the address for no name
	Addr netip.Addr // invalid before a look-up, or when only a proxy can make one
	Port uint16
}

// Verdict is the answer for one Destination.
type Verdict struct {
	Allowed bool
	// ByName means that only the name opens the address, so the traffic must
	// be for that name too.
	ByName bool
	// Reason is the entry that allows, or why none does.
	Reason string
}

// Deny refuses, for a reason.
func Deny(reason string) Verdict { return Verdict{Reason: reason} }

// opens asks the entries that allow.
func (s *Rules) opens(d Destination) Verdict {
	special := classify(d.Addr)
	if special.class == public && slices.Contains(s.own, plain(d.Addr)) {
		special = addressRange{netip.PrefixFrom(plain(d.Addr), plain(d.Addr).BitLen()), private}
	}
	switch {
	case special.class == forbidden || forbiddenName(d.Name):
		return Deny("link-local, metadata and reserved addresses are always refused")
	case isLocalhost(d.Name):
		return Deny("the host's loopback is called " + HostName)
	case special.class == loopback || d.Name == HostName:
		return s.first(d.Port, "the host's loopback needs an entry "+HostName+":PORT", func(r rule) bool { return r.name == HostName })
	case s.public:
		return Verdict{Allowed: true, Reason: "builds may reach the outside"}
	case special.class == private:
		// A wider range, such as 0.0.0.0/0, is no explicit entry.
		return s.first(d.Port, "a private address, or one of the host's, needs an entry of its own", func(r rule) bool {
			return r.prefix.Contains(plain(d.Addr)) && r.prefix.Bits() >= special.prefix.Bits()
		})
	}
	if v := s.first(d.Port, "", func(r rule) bool { return r.prefix.Contains(plain(d.Addr)) }); v.Allowed {
		return v
	}
	v := s.first(d.Port, "not on the allowlist", func(r rule) bool { return r.matchesName(d.Name) })
	v.ByName = true
	return v
}

func (s *Rules) first(port uint16, otherwise string, matches func(rule) bool) Verdict {
	for _, r := range s.rules {
		if r.matchesPort(port) && matches(r) {
			return Verdict{Allowed: true, Reason: r.text}
		}
	}
	return Deny(otherwise)
}

// Names lists the entries that are one name beyond the host.
func (s *Rules) Names() (names []string) {
	for _, r := range s.rules {
		if r.name != "" && r.name != HostName && r.name[0] != '*' {
			names = append(names, r.name)
		}
	}
	return names
}
