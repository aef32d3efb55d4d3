package inject

import (
	"crypto/x509"
	"fmt"
	"testing"
)

func TestACAVouchesOnlyForItsNames(t *testing.T) {
	all, err := Authorities(nil).Cover([]Rule{{Host: "api.example.com"}, {Host: "*.example.org"}})
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(all.PEM())
	all[0].Domains = []string{"com", "org"} // as one who had its key would use it
	for name, want := range map[string]bool{"api.example.com": true, "a.b.example.org": true, "example.com": false, "notexample.org": false} {
		issued, err := all.issue(name)
		if err != nil {
			t.Fatal(err)
		}
		leaf, _ := x509.ParseCertificate(issued.Certificate[0])
		if _, err := leaf.Verify(x509.VerifyOptions{DNSName: name, Roots: roots}); err == nil != want {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestUpdatesKeepTheCAsInUse(t *testing.T) {
	var all Authorities
	for i := range 3 * spareAuthorities {
		all, _ = all.Cover([]Rule{{Host: "kept.test"}, {Host: fmt.Sprint("n", i, ".test")}})
	}
	if len(all) > spareAuthorities+1 || all.index("n0.test") != 0 {
		t.Errorf("%d CAs are left, the first for %v", len(all), all[0].Domains)
	}
}
