package e2e

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/sbxkit/sbxkit/internal/kernel/kerneltest"
	"github.com/sbxkit/sbxkit/internal/testbin"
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
	if binDir, err = testbin.Build(sharedDir); err != nil {
		return err
	}
	kernel, err := kerneltest.Find(context.Background())
	if err != nil {
		return err
	}
	if err := os.Setenv("SBX_KERNEL", kernel.Path); err != nil {
		return err
	}
	return testbin.Isolate(sharedDir)
}

// skipInLab is for tests whose guests are too heavy for two layers of emulation.
func skipInLab(t *testing.T, why string) {
	t.Helper()
	if inLab {
		t.Skip("not run in the lab: " + why)
	}
}
