//go:build soak

package e2e

import (
	"fmt"
	"testing"
)

// The channel is busy until just before each snapshot.
func TestSoakAgentAnswersAfterEverySnapshot(t *testing.T) {
	n, image := newNode(t), busyboxImage(t)
	for i := range 50 {
		recipe := fmt.Sprintf("from: %s\ncpus: %d\nmemory: 192MiB\nstart: while sleep 0.01; do echo talking; done\nwarmup: echo %d >/tmp/round\n", image, 1+i%2, i)
		n.build(writeTree(t, map[string]string{"template.yaml": recipe}), "-t", "again:latest")
		assertEqual(t, "round", n.ok("sbxpull", "run", "again:latest", "--", "cat", "/tmp/round").stdout, fmt.Sprintln(i))
	}
}
