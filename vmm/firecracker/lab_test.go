package firecracker_test

import (
	"os"
	"testing"

	"github.com/sbxkit/sbxkit/internal/home"
	"github.com/sbxkit/sbxkit/internal/platform"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/vmmtest"
)

// installed returns the real Firecracker, which these tests run only in the lab.
func installed(t testing.TB, jailer string) vmm.Driver {
	if os.Getenv("SBX_LAB") == "" {
		t.Skip("a real Firecracker runs only under scripts/lab")
	}
	t.Setenv("SBX_JAILER", jailer)
	choice, err := platform.Choose(home.Dirs{Cache: t.TempDir()}, "firecracker")
	if err != nil {
		t.Fatal(err)
	}
	return choice.Driver
}

func TestLab(t *testing.T) {
	vmmtest.Build(t, installed(t, "")).Run(t)
}
