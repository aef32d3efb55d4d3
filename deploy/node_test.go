package deploy

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func write(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("systemd-analyze is not installed")
	}
	// It also wants the program to exist.
	unit := bytes.ReplaceAll(read(t, "systemd/sbxpull.service"), []byte("/usr/local/bin/sbxpull"), []byte("/bin/true"))
	out, err := exec.Command("systemd-analyze", "verify", write(t, "sbxpull.service", unit)).CombinedOutput()
	if err != nil || bytes.Contains(out, []byte("sbxpull.service")) { // unknown keys are only warnings
		t.Errorf("%v\n%s", err, out)
	}
}

func TestBuildKitParsesTheContainerfile(t *testing.T) {
	parsed, err := parser.Parse(bytes.NewReader(read(t, "Containerfile")))
	if err != nil {
		t.Fatal(err)
	}
	if stages, _, err := instructions.Parse(parsed.AST, nil); err != nil || len(stages) != 2 || len(parsed.Warnings) > 0 {
		t.Errorf("%d stages, warnings %v: %v", len(stages), parsed.Warnings, err)
	}
}
