//go:build soak

package registry_test

import (
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
)

func TestSoakKilledAtEveryWrite(t *testing.T) {
	killStride = 1
	for _, kind := range []string{storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) {
			runScenarios(t, storetest.NewSite(t, kind), killedPush, killedCopy, killedPrune)
		})
	}
}
