package firecracker

import "testing"

// PretendSwap makes the host seem to have swap until the test ends.
func PretendSwap(t *testing.T) {
	actual := hasSwap
	hasSwap = func() bool { return true }
	t.Cleanup(func() { hasSwap = actual })
}
