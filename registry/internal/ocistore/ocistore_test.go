package ocistore

import (
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

// No request is made here.
func TestAddresses(t *testing.T) {
	for host, want := range map[string]string{
		"docker.io":        "https://index.docker.io/v2/library/web/",
		"registry.example": "https://registry.example/v2/web/",
		"192.0.2.1:5000":   "https://192.0.2.1:5000/v2/web/",
		"localhost:5000":   "http://localhost:5000/v2/web/",
		"[::1]:5000":       "http://[::1]:5000/v2/web/",
	} {
		s, err := New(nil, host, "web", false)
		if err != nil || s.base.String() != want {
			t.Errorf("%s: got %v, %v", host, s, err)
		}
	}
	s, _ := New(nil, "registry.example", "web", false)
	for target, want := range map[string]struct{ allowed, credentials bool }{
		"https://REGISTRY.example:443/x": {true, true},
		"https://registry.example:444/x": {true, false},
		"https://cdn.example/x":          {true, false},
		"http://registry.example/x":      {false, false},
		"https://[fe80::1]/x":            {false, false},
	} {
		u, _ := url.Parse(target)
		if allowed, credentials := s.checkTarget(u) == nil, s.isRegistry(u); allowed != want.allowed || credentials != want.credentials {
			t.Errorf("%s: allowed %t, gets credentials %t", target, allowed, credentials)
		}
	}
}

func FuzzHeaders(f *testing.F) {
	const challenge = `Bearer realm="https://a.example/token", Service=a,scope="repository:b:pull,push"`
	want := map[string]string{"realm": "https://a.example/token", "service": "a", "scope": "repository:b:pull,push"}
	if got := parseChallenge(challenge); got.Scheme != "bearer" || !maps.Equal(got.Parameters, want) {
		f.Fatalf("got %+v", got)
	}
	f.Add(challenge)
	f.Add(`</a>; rel="prev", </b>; rel="next"`)
	f.Fuzz(func(t *testing.T, value string) {
		found := []string{nextLink(http.Header{"Link": {value}})}
		for _, parameter := range parseChallenge(value).Parameters {
			found = append(found, parameter)
		}
		for _, part := range found {
			if !strings.Contains(value, part) {
				t.Fatalf("%q is not in %q", part, value)
			}
		}
	})
}
