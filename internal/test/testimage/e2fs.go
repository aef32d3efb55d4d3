package testimage

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// Tool returns a program's path, or skips the test.
func Tool(t testing.TB, name string) string {
	t.Helper()
	// An ordinary user's PATH lacks sbin, where e2fsprogs are.
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Skipf("%s is not installed: run scripts/install-tools", name)
	return ""
}

// Fsck fails the test unless e2fsck finds nothing to say about a filesystem.
func Fsck(t testing.TB, path string) {
	t.Helper()
	out, err := exec.Command(Tool(t, "e2fsck"), "-fn", path).CombinedOutput()
	// It still exits with 0 after some questions, such as those about free counts.
	if err != nil || bytes.Contains(out, []byte("? no")) {
		t.Fatalf("e2fsck -fn: %v\n%.4000s", err, out)
	}
}

// Debugfs runs commands on a filesystem and returns their output, and any
// complaints after it. A single command is not echoed.
func Debugfs(t testing.TB, path string, commands ...string) string {
	t.Helper()
	cmd := exec.Command(Tool(t, "debugfs"), "-R", commands[0], path)
	if len(commands) > 1 {
		cmd.Args[1], cmd.Args[2] = "-f", "-"
		cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	}
	var stderr strings.Builder
	cmd.Env, cmd.Stderr = append(os.Environ(), "TZ=UTC"), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("debugfs %q: %v\n%s", commands, err, &stderr)
	}
	_, complaints, _ := strings.Cut(stderr.String(), "\n") // after its version
	return string(out) + complaints
}
