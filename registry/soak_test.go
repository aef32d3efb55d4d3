//go:build soak

package registry_test

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func TestSoakKilledAtEveryWrite(t *testing.T) {
	killStride = 1
	for _, kind := range []string{storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) {
			runScenarios(t, storetest.NewSite(t, kind), killedPush, killedCopy, killedPrune)
		})
	}
}

func TestSoakRaces(t *testing.T) {
	raceRounds = 25
	defer func() { raceRounds = 1 }()
	for _, kind := range []string{storetest.Dir, storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) { signedPushesRaceBesideAPrune(t, storetest.NewSite(t, kind).NewPlace(t)) })
	}
}

func TestSoakOtherServers(t *testing.T) {
	for name, start := range map[string]func(testing.TB) storetest.Site{
		"SeaweedFS": func(t testing.TB) storetest.Site {
			return storetest.Site{Kind: storetest.S3, URL: testserver.SeaweedFS(t).URL}
		},
		"Garage": func(t testing.TB) storetest.Site {
			return storetest.Site{Kind: storetest.S3, URL: testserver.Garage(t).URL, NoSwap: true}
		},
		"distribution3": func(t testing.TB) storetest.Site {
			return storetest.NewSite(t, storetest.OCI, testserver.RegistryOptions{Version3: true})
		},
	} {
		t.Run(name, func(t *testing.T) { runScenarios(t, start(t), slices.Concat(everyStore, overHTTP)...) })
	}
}

func TestSoakMoto(t *testing.T) {
	server := testserver.Moto(t)
	t.Run("a versioned bucket", func(t *testing.T) { pruneSaysThatVersionsStay(t, server) })
	t.Run("a role", func(t *testing.T) {
		var signers sync.Map
		proxy := testserver.Proxy(t, server.URL, testserver.ProxyOptions{Faults: func(r *http.Request) testserver.Fault {
			signers.Store(signerOf(r), r.Header.Get("X-Amz-Security-Token"))
			return testserver.None
		}})
		useAWS(t, server.URL, "[default]\nrole_arn = arn:aws:iam::123456789012:role/pusher\nsource_profile = source\n"+
			"[profile source]\naws_access_key_id = source\naws_secret_access_key = s\n")
		pushTwice(t, storetest.Open(t, server.Ref("role"), registry.Options{S3Endpoint: proxy.URL}))
		for signer, token := range signers.Range {
			if !strings.HasPrefix(signer.(string), "ASIA") || token == "" {
				t.Errorf("%s signed a request, and is no session of the role", signer)
			}
		}
	})
}
