package policy

import (
	"net/netip"
	"strings"
	"testing"
)

func allow(entries ...string) Policy { return Policy{Allow: entries} }

func compiled(t testing.TB, p Policy) *Rules {
	t.Helper()
	set, err := p.Compile()
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func at(name, addr string, port uint16) Destination {
	parsed, _ := netip.ParseAddr(addr)
	return Destination{name, parsed, port}
}

func TestDecide(t *testing.T) {
	const own = "198.51.100.7"
	for _, c := range []struct {
		entry string
		to    Destination
		want  bool
	}{
		{" Example.COM. ", at("example.com", "203.0.113.1", 22), true},
		{"example.com", at("www.example.com", "203.0.113.1", 22), false},
		{"example.com", at("", "203.0.113.1", 22), false},
		{"bücher.example", at("xn--bcher-kva.example", "203.0.113.1", 443), true},
		{"*.example.com:443", at("a.b.example.com", "203.0.113.1", 443), true},
		{"*.example.com:443", at("a.example.com", "203.0.113.1", 80), false},
		{"*.example.com", at("example.com", "203.0.113.1", 443), false},
		{"*.example.com", at("badexample.com", "203.0.113.1", 443), false},
		{"*", at("example.org", "203.0.113.1", 443), true},
		{"*", at("", "203.0.113.1", 443), false},
		{"*", at(HostName, "", AnyPort), false},
		{"*.internal", at(HostName, "127.0.0.1", 80), false},
		{"*.internal", at("metadata.google.internal", "", AnyPort), false},
		{"0.0.0.0/0", at("", "203.0.113.1", 443), true},
		{"0.0.0.0/0", at("example.org", "", AnyPort), false},
		{"0.0.0.0/0", at("", "10.0.0.1", 443), false},
		{"0.0.0.0/0", at("", "100.64.0.1", 443), false},
		{"0.0.0.0/0", at("", own, 443), false},
		{own, at("", own, 443), true},
		{"10.0.0.0/7", at("", "10.0.0.1", 443), false},
		{"10.0.0.0/8", at("", "10.0.0.1", 443), true},
		{"10.1.2.3/16:5432", at("", "10.1.0.9", 5432), true},
		{"::ffff:10.0.0.1", at("", "10.0.0.1", 443), true},
		{"::/0", at("", "::ffff:10.0.0.1", 443), false},
		{"::/0", at("", "64:ff9b::a00:1", 443), false},
		{"::/0", at("", "fd12::1", 443), false},
		{"fd12::1", at("", "fd12::1", 443), true},
		{"[fd12::1]:443", at("", "fd12::1", 443), true},
		{"[fd12::/16]:443", at("", "fd12::1", 80), false},
		{"fd12::/16:443", at("", "fd12::1", 443), true},
		{HostName + ":80", at("a.example", "64:ff9b::7f00:1", 80), false},
	} {
		set := compiled(t, allow(c.entry))
		set.own = []netip.Addr{netip.MustParseAddr(own)}
		if got := set.Decide(c.to); got.Allowed != c.want {
			t.Errorf("%q on %v: %+v", c.entry, c.to, got)
		}
	}
}

func TestNothingOpensLinkLocalOrMetadataAddresses(t *testing.T) {
	entries := []string{"*", "0.0.0.0/0", "::/0", "169.0.0.0/8", "100.64.0.0/10", "fc00::/7", HostName + ":80"}
	for _, addr := range strings.Fields(`169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192
		0.0.0.0 :: 224.0.0.1 255.255.255.255 192.0.2.2 fe80::1 fe80::1%eth0 fd00:ec2::254 fd20:ce::254
		::ffff:169.254.169.254 ::169.254.169.254 ::ffff:0:a9fe:a9fe 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::1`) {
		for _, public := range []bool{false, true} {
			if v := compiled(t, Policy{entries, public}).Decide(at("a.example", addr, 80)); v.Allowed {
				t.Errorf("%s is allowed by %q", addr, v.Reason)
			}
		}
	}
}

func TestValidateNamesTheFix(t *testing.T) {
	for entry, want := range map[string]string{
		"":                         "write HOST",
		"a b":                      "write HOST",
		"exa*mple.com":             "write HOST",
		"example.com/path":         "write HOST",
		"10.0.0.0/33":              "write HOST",
		"10.0.0":                   "write HOST",
		"0xa9fea9fe":               "write HOST",
		"https://example.com":      "is a URL",
		"example.com:":             "not a port",
		"example.com:0":            "not a port",
		"example.com:65536":        "not a port",
		"localhost:8080":           HostName + ":PORT",
		"127.0.0.1:8080":           HostName + ":PORT",
		"[::1]:8080":               HostName + ":PORT",
		HostName:                   HostName + ":PORT",
		"169.254.169.254":          "never",
		"169.254.0.0/16":           "never",
		"[::ffff:a9fe:a9fe]:80":    "never",
		"metadata.google.internal": "never",
	} {
		if err := allow(entry).Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", entry, err, want)
		}
	}
}

func FuzzAllowlistEntry(f *testing.F) {
	for _, seed := range []string{"*.example.com:443", "10.0.0.0/8", "[fd00::/8]:80", "0.0.0.0/0", "bücher.example", "*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, entry string) {
		set, err := allow(entry).Compile()
		if err != nil {
			return
		}
		if r := set.rules[0]; (r.name != "") == r.prefix.IsValid() {
			t.Fatalf("%q is neither a name nor a range: %+v", entry, r)
		}
		if set.Decide(at("example.com", "169.254.169.254", 80)).Allowed {
			t.Fatalf("%q opens a metadata address", entry)
		}
	})
}
