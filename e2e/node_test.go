package e2e

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/home"
)

// patience bounds every wait. No test depends on how fast anything is.
const patience = 8 * time.Minute

// node is a machine with its own, empty $SBX_HOME. When its test ends, its
// sandboxes are stopped and nothing of them may remain.
type node struct {
	t    *testing.T
	home string
	dirs home.Dirs
	// env is added to the tools' environment.
	env []string
	// bin, if set, holds the tools in place of binDir.
	bin string
}

func newNode(t *testing.T) *node {
	t.Helper()
	dir, err := os.MkdirTemp(sharedDir, "home-")
	if err != nil {
		t.Fatal(err)
	}
	n := &node{t: t, home: dir}
	if n.dirs, err = home.Find(dir); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		for id := range strings.FieldsSeq(n.try("sbxpull", "ps", "-aq").stdout) {
			n.try("sbxpull", "stop", id)
		}
		n.assertNoSandboxes()
		_ = os.RemoveAll(dir) // a lazy server may still be unmounting
	})
	return n
}

// in returns the same node for a subtest.
func (n *node) in(t *testing.T) *node {
	sub := *n
	sub.t = t
	return &sub
}

// host opens the node through the Go API.
func (n *node) host() *host.Host {
	n.t.Helper()
	h, err := host.Open(host.Options{Home: n.home})
	if err != nil {
		n.t.Fatal(err)
	}
	return h
}

// result is how a tool ended.
type result struct {
	stdout, stderr string
	code           int
}

// command prepares one of the tools.
func (n *node) command(tool string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	n.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(cmp.Or(n.bin, binDir), tool), args...)
	cmd.Env = append(append(os.Environ(), "SBX_HOME="+n.home), n.env...)
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// finish runs a command from n.command to its end.
func (n *node) finish(cmd *exec.Cmd) result {
	n.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		n.t.Fatalf("%s: %v", cmd, err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// try runs a tool, whatever its status.
func (n *node) try(tool string, args ...string) result {
	n.t.Helper()
	return n.finish(n.command(tool, args...))
}

// ok runs a tool that must succeed.
func (n *node) ok(tool string, args ...string) result {
	n.t.Helper()
	r := n.try(tool, args...)
	if r.code != 0 {
		n.t.Fatalf("%s %q: status %d\n%s%s", tool, args, r.code, r.stdout, r.stderr)
	}
	return r
}

// fails runs a tool that must fail, and say want.
func (n *node) fails(want, tool string, args ...string) result {
	n.t.Helper()
	r := n.try(tool, args...)
	if r.code == 0 || !strings.Contains(r.stderr, want) {
		n.t.Fatalf("%s %q: status %d, want a failure that says %q\n%s%s", tool, args, r.code, want, r.stdout, r.stderr)
	}
	return r
}

// json runs a tool with --json and decodes its result.
func (n *node) json(into any, tool string, args ...string) {
	n.t.Helper()
	r := n.ok(tool, append([]string{"--json"}, args...)...)
	if err := json.Unmarshal([]byte(r.stdout), into); err != nil {
		n.t.Fatalf("%s %q: %v\n%s", tool, args, err, r.stdout)
	}
}

// build runs `sbxbuild build` on the VMM under test.
func (n *node) build(recipe string, flags ...string) result {
	n.t.Helper()
	return n.ok("sbxbuild", buildArgs(recipe, flags...)...)
}

func buildArgs(recipe string, flags ...string) []string {
	return append([]string{"build", recipe, "--vmm", vmmName()}, flags...)
}

// start returns a ready sandbox.
func (n *node) start(ref string, flags ...string) host.SandboxInfo {
	n.t.Helper()
	var info host.SandboxInfo
	n.json(&info, "sbxpull", append([]string{"start", ref}, flags...)...)
	return info
}

// sh runs a script that must succeed, and returns its trimmed output. flags are exec's.
func (n *node) sh(id, script string, flags ...string) string {
	n.t.Helper()
	return strings.TrimSpace(n.ok("sbxpull", append(append([]string{"exec"}, flags...), id, "--", "/bin/sh", "-ec", script)...).stdout)
}

// assertNoSandboxes waits until no sandbox's directory or process is left.
func (n *node) assertNoSandboxes() {
	n.t.Helper()
	eventually(n.t, "every sandbox's files and processes are gone", func() bool {
		left, _ := os.ReadDir(n.dirs.Sandboxes())
		disks, _ := os.ReadDir(n.dirs.Disks())
		return len(left)+len(disks) == 0 && len(processesIn(n.dirs.Sandboxes(), n.dirs.Disks())) == 0
	})
}

// processesIn lists the processes that have a file open below one of dirs.
func processesIn(dirs ...string) (pids []int) {
	links, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, link := range links {
		if target, _ := os.Readlink(link); slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(target, dir+"/") }) {
			pid, _ := strconv.Atoi(strings.Split(link, "/")[2])
			if len(pids) == 0 || pids[len(pids)-1] != pid {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience / 4); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

// writeTree makes a directory of files. Those that start with "#!" are executable.
func writeTree(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		path, mode := filepath.Join(dir, name), os.FileMode(0o644)
		if strings.HasPrefix(content, "#!") {
			mode = 0o755
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), mode)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func assertEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func assertContains(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
}

func removeAll(t *testing.T, path string) {
	t.Helper()
	if err := os.RemoveAll(path); err != nil {
		t.Fatal(err)
	}
}
