package policy

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestNarrow(t *testing.T) {
	ceiling, addr := []string{"*.test", "203.0.113.0/24"}, netip.MustParseAddr
	inside, named, lookup := Destination{"", addr("203.0.113.7"), 443}, Destination{"a.test", addr("203.0.113.7"), 443}, Destination{Name: "a.test"}
	for _, c := range []struct {
		deny, unless    string
		to              Destination
		allowed, byName bool
	}{
		{"203.0.113.0/29", "", inside, false, false},
		{"203.0.113.0/29", "", named, false, false},
		{"203.0.113.0/29", "", lookup, true, true},
		{"203.0.113.8/29 169.254.0.0/16", "", inside, true, false},
		{"0.0.0.0/0", "", lookup, false, false},
		{"0.0.0.0/0", "", Destination{"a.test", addr("2001:db8::1"), 443}, false, false},
		{"0.0.0.0/0", "203.0.113.7", inside, true, false},
		{"0.0.0.0/0", "A.test", named, true, true},
		{"0.0.0.0/0", "a.test", lookup, true, true},
		{"0.0.0.0/0", "a.test", inside, false, false},
		{"", "10.0.0.0/8", Destination{"", addr("10.0.0.1"), 80}, false, false},
	} {
		rules, err := Policy{Allow: slices.Concat(ceiling, Narrow(strings.Fields(c.deny), strings.Fields(c.unless)))}.Compile()
		if err != nil {
			t.Fatal(err)
		}
		if v := rules.Decide(c.to); v.Allowed != c.allowed || v.Allowed && v.ByName != c.byName {
			t.Errorf("%+v: got %+v", c, v)
		}
	}
}

func FuzzNarrowOpensNothing(f *testing.F) {
	f.Add("0.0.0.0/0", "*")
	f.Fuzz(func(t *testing.T, deny, unless string) {
		if rules, err := (Policy{Allow: Narrow([]string{deny}, []string{unless})}).parse(); err == nil && len(rules.rules) > 0 {
			t.Errorf("got %+v", rules.rules)
		}
	})
}
