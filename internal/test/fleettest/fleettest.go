// Package fleettest runs a fleet as processes on this machine: the chart's commands,
// under the chart's service accounts, beside a real API server.
package fleettest

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// Fleet has no process at first.
type Fleet struct {
	*clustertest.Server
	t   testing.TB
	bin string
}

// Start installs the chart with a store. bin has the tools.
func Start(t testing.TB, bin, store string) *Fleet {
	t.Helper()
	return &Fleet{clustertest.Start(t, "--set", "store.ref="+store), t, bin}
}

// AddKey returns a new API key.
func (f *Fleet) AddKey(name string, flags ...string) string {
	f.t.Helper()
	cmd := exec.Command(filepath.Join(f.bin, "sbxgate"), append([]string{"key", "add", name, "--kubeconfig", f.Admin}, flags...)...)
	cmd.Stderr = os.Stderr
	key, err := cmd.Output()
	fatal.If(f.t, err)
	return strings.TrimSpace(string(key))
}

// Share makes a SandboxTemplate, and returns when so many nodes serve it.
func (f *Fleet) Share(name, ref string, pool, nodes int) {
	f.t.Helper()
	fatal.If(f.t, f.SetTemplate(name, fmt.Sprintf("ref: %q, pool: %d", ref, pool)))
	f.AwaitTemplate(name, func(s cluster.TemplateStatus) bool { return s.Updated == nodes })
}

// Process is a node or a gateway. It is killed when the test ends.
type Process struct {
	// Address is where it serves, and Status where its probes and metrics are.
	Address, Status string

	fleet     *Fleet
	home, log string
	args      []string
	cmd       *exec.Cmd
	ended     chan error
}

// Node starts a node on a machine of its own, whose $SBX_HOME is home.
func (f *Fleet) Node(name, home string, flags ...string) *Process {
	f.t.Helper()
	f.SetNode(name, "kubernetes.io/os: linux", false)
	address := testserver.FreeAddress(f.t)
	return f.start(clustertest.Node, home, address, append([]string{"--name", name, "--advertise", address}, flags...))
}

// Gateway starts a gateway.
func (f *Fleet) Gateway() *Process {
	f.t.Helper()
	return f.start(clustertest.Gateway, f.t.TempDir(), testserver.FreeAddress(f.t), nil)
}

func (f *Fleet) start(role clustertest.Role, home, address string, flags []string) *Process {
	f.t.Helper()
	p := &Process{Address: address, Status: testserver.FreeAddress(f.t), fleet: f, home: home, log: filepath.Join(f.t.TempDir(), "log")}
	// Of two flags with one name, the later holds.
	p.args = slices.Concat(f.Pod(role).Containers[0].Args, flags, []string{
		"--in-cluster=false", "--kubeconfig", f.Kubeconfig(role), "--secrets", f.Secrets(role),
		"--listen", p.Address, "--status-address", p.Status, "--audit-log", p.log + ".audit",
	})
	f.t.Cleanup(func() {
		if p.Kill(); f.t.Failed() {
			audit, _ := os.ReadFile(p.log + ".audit") // it may not have come so far
			faults := slices.DeleteFunc(bytes.SplitAfter(audit, []byte("\n")), func(line []byte) bool { return !bytes.Contains(line, []byte(`"error"`)) })
			f.t.Logf("the log of the %s at %s:\n%s%s", role, p.Address, p.Log(), bytes.Join(faults[:min(len(faults), 20)], nil))
		}
	})
	p.Start()
	return p
}

// Start returns when the process is ready. It does nothing to one that runs.
func (p *Process) Start() {
	t := p.fleet.t
	t.Helper()
	if p.cmd != nil {
		return
	}
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	fatal.If(t, err)
	defer log.Close()
	cmd, ended := exec.Command(filepath.Join(p.fleet.bin, "sbxgate"), p.args...), make(chan error, 1)
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), "SBX_HOME="+p.home), log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	fatal.If(t, cmd.Start())
	p.cmd, p.ended = cmd, ended
	go func() { ended <- cmd.Wait() }()
	clustertest.Await(t, func() error {
		if len(ended) > 0 {
			t.Fatalf("%s has ended:\n%s", cmd, p.Log())
		}
		reply, err := http.Get("http://" + p.Status + "/readyz")
		if err == nil && (reply.Body.Close() != nil || reply.StatusCode != http.StatusOK) {
			err = errors.New(reply.Status)
		}
		return err
	})
}

// Stop returns when the process has ended in good order, which for a node is after its drain.
func (p *Process) Stop() {
	p.fleet.t.Helper()
	if err := p.end(syscall.SIGTERM); err != nil {
		p.fleet.t.Errorf("stopping the process at %s: %v", p.Address, err)
	}
}

// Kill gives it no warning.
func (p *Process) Kill() { _ = p.end(syscall.SIGKILL) }

func (p *Process) end(signal syscall.Signal) error {
	if p.cmd == nil {
		return nil
	}
	defer func() { p.cmd = nil }()
	return errors.Join(p.cmd.Process.Signal(signal), <-p.ended)
}

// Log returns what it has written, in all of its runs.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log) // it may not have started
	return string(text)
}

// PID is that of its present run.
func (p *Process) PID() int { return p.cmd.Process.Pid }
