package registry

import "testing"

// No request is made here.
func TestAMirrorOfDockerHubKnowsTheLibrary(t *testing.T) {
	ref, _ := ParseRef("docker.io/debian:12")
	for _, origin := range []string{"", "docker.io", "index.docker.io"} {
		if got, ok := (Mirror{Origin: origin, Location: "cache.example"}).rewrite(ref); !ok || got.Repository() != "cache.example/library/debian" {
			t.Errorf("with origin %q: got %s, %t", origin, got, ok)
		}
	}
}
