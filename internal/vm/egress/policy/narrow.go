package policy

import (
	"errors"
	"slices"
	"strings"
)

// Entries that begin so open nothing. A "deny" takes a range away from what the other
// entries open, and an "unless" keeps a name or a range out of every "deny".
const (
	denyPrefix   = "deny="
	unlessPrefix = "unless="
)

// Narrow returns the entries that take deny away from an allowlist, but for unless.
// Whatever their text, they open nothing.
func Narrow(deny, unless []string) (entries []string) {
	for _, text := range deny {
		entries = append(entries, denyPrefix+strings.TrimSpace(text))
	}
	for _, text := range unless {
		entries = append(entries, unlessPrefix+strings.TrimSpace(text))
	}
	return entries
}

// add reads one entry of any kind.
func (s *Rules) add(text string) error {
	text, list := strings.TrimSpace(text), &s.rules
	if rest, ok := strings.CutPrefix(strings.ToLower(text), denyPrefix); ok {
		text, list = rest, &s.denied
	} else if rest, ok := strings.CutPrefix(strings.ToLower(text), unlessPrefix); ok {
		text, list = rest, &s.spared
	}
	r, err := parseRule(text)
	switch {
	case list != &s.rules && r.prefix.IsValid(): // it may be one that nothing opens
	case err != nil:
		return err
	case list == &s.denied:
		return errors.New("only an address or a range can be denied")
	}
	*list = append(*list, r)
	return nil
}

// Decide is the whole policy: every look-up and connection passes through it.
func (s *Rules) Decide(d Destination) Verdict {
	v := s.opens(d)
	// A range of all addresses covers both families, and names that have no address yet.
	i := slices.IndexFunc(s.denied, func(r rule) bool {
		return (r.port == 0 || r.port == d.Port) && (r.prefix.Bits() == 0 || r.prefix.Contains(plain(d.Addr)))
	})
	spared := func(matches func(rule) bool) bool {
		return slices.ContainsFunc(s.spared, func(r rule) bool { return r.matchesPort(d.Port) && matches(r) })
	}
	switch {
	case !v.Allowed || i < 0 || spared(func(r rule) bool { return r.prefix.Contains(plain(d.Addr)) }):
		return v
	case spared(func(r rule) bool { return r.matchesName(d.Name) }):
		v.ByName = v.ByName || d.Name != HostName
		return v
	}
	return Deny(denyPrefix + s.denied[i].text)
}
