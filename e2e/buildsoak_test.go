//go:build soak

package e2e

import (
	"syscall"
	"testing"
)

func TestSoakInterruptsAtEveryStage(t *testing.T) {
	var interruptions []interruption
	for _, stage := range []string{"inputs", "rootfs", "boot", "start", "ready", "warmup", "snapshot", "rehearsal", "pack", "store", "push", "pull", "verify"} {
		interruptions = append(interruptions, interruption{syscall.SIGTERM, "==> " + stage}, interruption{syscall.SIGKILL, "==> " + stage})
	}
	interruptBuilds(t, interruptions)
}

func TestSoakBuildFaults(t *testing.T) { buildUnderFaults(t, 20) }
