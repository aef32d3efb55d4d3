// Package kerneltest gives tests a guest kernel that is unpacked once per machine.
package kerneltest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/vm/kernel"
)

// Find returns $SBX_KERNEL, else the distribution's kernel, from the user's
// cache whatever $SBX_HOME says. Pass its Path to a tool as $SBX_KERNEL.
func Find(ctx context.Context) (*kernel.Kernel, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	return kernel.Load(ctx, "", filepath.Join(cache, "sbxkit", "kernels"), nil)
}

// Load is Find for a test, which it skips on a machine with no default kernel.
func Load(t testing.TB) *kernel.Kernel {
	t.Helper()
	if _, err := exec.LookPath("apt-get"); err != nil && os.Getenv("SBX_KERNEL") == "" {
		t.Skip("no guest kernel: there is no apt here, and SBX_KERNEL is not set")
	}
	k, err := Find(t.Context())
	fatal.If(t, err)
	return k
}
