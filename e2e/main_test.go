package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/testbin"
)

var (
	// binDir holds the tools, and sharedDir what outlives one test.
	binDir, sharedDir string
	// inLab is set inside scripts/lab, where everything is about ten times slower.
	inLab = os.Getenv("SBX_LAB") != ""
)

// vmmName is the VMM under test, for --vmm.
func vmmName() string {
	if inLab {
		return "firecracker"
	}
	return "qemu"
}

func TestMain(m *testing.M) {
	if err := setUp(); err != nil {
		fmt.Fprintf(os.Stderr, "e2e: %v\n(`make test` installs what the tests need)\n", err)
		os.Exit(1)
	}
	code := m.Run()
	_ = os.RemoveAll(sharedDir)
	os.Exit(code)
}

func setUp() (err error) {
	if sharedDir, err = os.MkdirTemp("", "sbx-e2e-"); err != nil {
		return err
	}
	binDir, err = testbin.SetUp(sharedDir)
	return err
}

// skipInLab is for tests that take minutes under two layers of emulation.
// scripts/soak runs those there that depend on the VMM.
func skipInLab(t *testing.T, why string) {
	t.Helper()
	if inLab && os.Getenv("SBX_LAB_ALL") == "" {
		t.Skip("left out of `make lab`: " + why)
	}
}
