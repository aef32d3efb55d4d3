package testserver

import (
	"fmt"
	"net/http"
	"testing"
)

// Route is one way to an image from inside a closed network.
type Route struct {
	// Image is the reference to use, which cannot be reached without Config.
	Image string
	// Config is the text of a host's configuration file.
	Config string
}

// ClosedNetwork returns the routes to rest, such as "name:tag", in a registry:
// by proxy, and by a mirror of an origin that a firewall answers for.
func ClosedNetwork(t testing.TB, registry *RegistryServer, rest string) map[string]Route {
	firewall := Imitate(t, registry.URL, habit(func(w http.ResponseWriter, r *http.Request) bool {
		return refuse(w, r, http.StatusUnavailableForLegalReasons, "BLOCKED", "")
	}))
	return map[string]Route{
		"proxy":  {firewall + "/" + rest, "proxy: " + Imitate(t, registry.URL)},
		"mirror": {firewall + "/" + rest, fmt.Sprintf("mirrors: [%q]", registry.Host)},
	}
}
