package workdir_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/builder/internal/workdir"
)

func TestNewSweepsOnlyWhatNobodyHolds(t *testing.T) {
	parent := t.TempDir()
	running, err := workdir.New(t.Context(), parent)
	if err != nil {
		t.Fatal(err)
	}
	if err := os.MkdirAll(filepath.Join(parent, "killed", "vm"), 0o700); err != nil {
		t.Fatal(err)
	}
	next, err := workdir.New(t.Context(), parent)
	if err != nil {
		t.Fatal(err)
	}
	if err := next.Close(); err != nil {
		t.Fatal(err)
	}
	if left, _ := filepath.Glob(filepath.Join(parent, "*")); len(left) != 1 || left[0] != running.Path {
		t.Errorf("left %q, want only %s", left, running.Path)
	}
	running.Close()
}
