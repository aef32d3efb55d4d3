//go:build soak

package e2e

import (
	"fmt"
	"testing"
)

func TestSoakCapturesThatAreCutShort(t *testing.T) { cutCapturesShort(t, 300) }

func TestSoakRandomCaptures(t *testing.T) {
	for seed := range uint64(5) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { captureAtRandom(t, seed+2, 100) })
	}
}
