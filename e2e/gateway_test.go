package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// baseTemplate is the shipped one that E2B's SDKs start by default.
var baseTemplate = &sharedTemplate{name: "base", recipe: func(t *testing.T) (string, []string) {
	skipInLab(t, "a Debian image takes too long to build there")
	return "../templates/base", []string{"--from", baseImage(t, "base")}
}}

// gateway is a running `sbxgate serve`, and a key for it.
type gateway struct {
	n        *node
	url, key string
	// variables are those that it printed.
	variables map[string]string
	cmd       *exec.Cmd
}

func (n *node) gateway(flags ...string) *gateway {
	n.t.Helper()
	g := &gateway{n: n}
	g.key = g.addKey("test")
	g.start(flags...)
	return g
}

// sharing returns the flag that makes a gateway share templates, under their last names.
func sharing(t *testing.T, refs ...string) string {
	return "--file=" + writeTree(t, map[string]string{"wanted.yaml": "- " + strings.Join(refs, "\n- ")}) + "/wanted.yaml"
}

func (g *gateway) addKey(name string, flags ...string) string {
	g.n.t.Helper()
	return strings.TrimSpace(g.n.ok("sbxgate", append([]string{"key", "add", name}, flags...)...).stdout)
}

func (g *gateway) start(flags ...string) {
	t := g.n.t
	t.Helper()
	var log bytes.Buffer
	cmd := exec.Command(filepath.Join(binDir, "sbxgate"), append([]string{"serve", "--json", "--listen", "127.0.0.1:0", "--vmm", vmmName()}, flags...)...)
	cmd.Env, cmd.Stderr = g.n.command("sbxgate").Env, &log
	announcement := must1(cmd.StdoutPipe())(t)
	fatal.If(t, cmd.Start())
	g.cmd = cmd
	t.Cleanup(func() {
		if g.stop(syscall.SIGTERM); t.Failed() {
			audit, _ := os.ReadFile(g.auditLog())
			faults := slices.DeleteFunc(strings.SplitAfter(string(audit), "\n"), func(line string) bool { return !strings.Contains(line, `"error"`) })
			t.Logf("the gateway's log:\n%s%s", &log, strings.Join(faults, ""))
		}
	})
	fatal.If(t, json.NewDecoder(announcement).Decode(&g.variables))
	g.url = g.variables["E2B_API_URL"]
}

func (g *gateway) auditLog() string { return filepath.Join(g.n.dirs.Logs(), "gateway.jsonl") }

func (g *gateway) stop(signal syscall.Signal) {
	if g.cmd.ProcessState == nil {
		if err := errors.Join(g.cmd.Process.Signal(signal), g.cmd.Wait()); err != nil && signal != syscall.SIGKILL {
			g.n.t.Errorf("stopping the gateway: %v", err)
		}
	}
}

// sdks returns the directory that scripts/sdks made ahead.
func sdks(t *testing.T) string {
	t.Helper()
	out, err := exec.Command("../scripts/sdks", "--cached").Output()
	if err != nil {
		t.Skip("E2B's SDKs are not installed: run scripts/sdks, as `make test` does")
	}
	return strings.TrimSpace(string(out))
}

// python runs a program of e2e/sdk, which must succeed, and returns its output.
func (g *gateway) python(program string, env ...string) string {
	g.n.t.Helper()
	return g.runSDK(env, sdks(g.n.t)+"/bin/python", filepath.Join("sdk", program))
}

// typescript is python for Node, which looks for packages beside a program.
func (g *gateway) typescript(program string, env ...string) string {
	t := g.n.t
	t.Helper()
	dir := writeTree(t, map[string]string{program: string(must1(os.ReadFile(filepath.Join("sdk", program)))(t))})
	fatal.If(t, os.Symlink(sdks(t)+"/node_modules", dir+"/node_modules"))
	return g.runSDK(env, sdks(t)+"/bin/node", filepath.Join(dir, program))
}

// runSDK sets every URL, since one that is unset means E2B's cloud, and no other variable of E2B's.
func (g *gateway) runSDK(env []string, program string, args ...string) string {
	t := g.n.t
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "E2B_API_KEY=" + g.key}, env...)
	for name, want := range map[string]string{"E2B_API_URL": g.url, "E2B_SANDBOX_URL": g.url, "E2B_VOLUME_API_URL": g.url, "E2B_DOMAIN": "localhost"} {
		if g.variables[name] != want || !strings.Contains(g.url, "://127.0.0.1:") {
			t.Fatalf("the gateway printed %v", g.variables)
		}
		cmd.Env = append(cmd.Env, name+"="+want)
	}
	r := g.n.finish(cmd)
	if r.code != 0 {
		t.Fatalf("%q: status %d\n%s%s", args, r.code, r.stdout, r.stderr)
	}
	return r.stdout
}
