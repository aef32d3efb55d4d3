//go:build soak

package e2e

import (
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

func TestSoakInterruptsAtEveryStage(t *testing.T) {
	var interruptions []interruption
	for _, stage := range []string{"inputs", "rootfs", "boot", "start", "ready", "warmup", "settle", "snapshot", "rehearsal", "pack", "store", "push", "pull", "verify"} {
		interruptions = append(interruptions, interruption{syscall.SIGTERM, "==> " + stage}, interruption{syscall.SIGKILL, "==> " + stage})
	}
	interruptBuilds(t, interruptions)
}

func TestSoakBuildFaults(t *testing.T) {
	for _, kind := range []string{storetest.Dir, storetest.S3, storetest.OCI} {
		t.Run(kind, func(t *testing.T) {
			if buildUnderFaults(t, kind, 8, testserver.Weather()) == 0 {
				t.Error("no fault stopped any build")
			}
		})
	}
}
