package boot

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

// AgentPath finds sbxagent: at $SBX_AGENT, beside this program, or on PATH.
func AgentPath() (string, error) {
	if path := os.Getenv("SBX_AGENT"); path != "" {
		_, err := os.Stat(path)
		return path, err
	}
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "sbxagent")); err == nil {
			return path, nil
		}
	}
	if path, err := exec.LookPath("sbxagent"); err == nil {
		return path, nil
	}
	return "", errors.New("sbxagent is neither beside this program nor on PATH: run `go install ./cmd/...` in sbxkit's source, or set SBX_AGENT")
}
