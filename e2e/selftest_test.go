package e2e

import (
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/selftest"
)

func TestSelfTest(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	var report selftest.Report
	n.json(&report, "sbxbuild", "doctor", "--selftest", "--vmm", vmmName())
	assertEqual(t, "the VMM", report.VMM.Name, vmmName())
	var phases string
	for _, phase := range report.Phases {
		phases += phase.Name + phase.Error + ", "
	}
	assertContains(t, phases, "build, ", "restore, ", "fork, ", "pause, resume, check again, ")
	left, _ := filepath.Glob(filepath.Join(n.home, "*", "selftest*"))
	assertEqual(t, "directories left behind", len(left), 0)

	// A failure still gives the report.
	failed := n.fails("failed at: prepare", "sbxbuild", "doctor", "--selftest", "--vmm", "vmware")
	assertContains(t, failed.stdout, report.Profile.Kernel, "auto, firecracker or qemu")
	n.fails("--selftest", "sbxbuild", "doctor", "--vmm", "qemu")
}
