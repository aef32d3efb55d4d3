package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// nodeDaemon is a running `sbxpull serve` with one pool.
type nodeDaemon struct {
	*client.Client
	n   *node
	cmd *exec.Cmd
	log bytes.Buffer // to read once cmd has ended
}

// serve returns when the pool is full.
func (n *node) serve(ref string, size int, flags ...string) *nodeDaemon {
	n.t.Helper()
	wanted := writeTree(n.t, map[string]string{"wanted.yaml": fmt.Sprintf("templates:\n  - {ref: %q, pool: %d}\n", ref, size)})
	d := &nodeDaemon{n: n, Client: must1(client.New(n.dirs.DaemonSocket()))(n.t)}
	args := append([]string{"serve", "-f", filepath.Join(wanted, "wanted.yaml")}, flags...)
	d.cmd = exec.Command(filepath.Join(binDir, "sbxpull"), args...) // with no deadline: a soak takes long
	d.cmd.Env, d.cmd.Stderr = n.command("sbxpull").Env, &d.log
	fatal.If(n.t, d.cmd.Start())
	n.t.Cleanup(func() {
		d.stop(syscall.SIGTERM)
		d.Close()
		if n.t.Failed() {
			n.t.Logf("the daemon's log:\n%s", &d.log)
		}
	})
	d.waitFull()
	return d
}

func (d *nodeDaemon) stop(signal syscall.Signal) {
	if d.cmd.ProcessState == nil {
		if err := errors.Join(d.cmd.Process.Signal(signal), d.cmd.Wait()); err != nil && signal != syscall.SIGKILL {
			d.n.t.Errorf("stopping the daemon: %v", err)
		}
	}
}

// pool is the zero status until the daemon answers.
func (d *nodeDaemon) pool() host.PoolStatus {
	pools, _ := d.Pools(context.Background())
	return append(pools, host.PoolStatus{})[0]
}

func (d *nodeDaemon) waitFull() {
	d.n.t.Helper()
	eventually(d.n.t, "the pool is full", func() bool {
		p := d.pool()
		return p.Ready && p.Idle-p.Stale == p.Size && len(d.warm()) == p.Size
	})
}

func (d *nodeDaemon) warm() []host.SandboxInfo {
	all := must1(d.n.host().Sandboxes())(d.n.t)
	return slices.DeleteFunc(all, func(info host.SandboxInfo) bool { return info.State != host.StateWarm })
}

func (d *nodeDaemon) claim(ref string, opts host.StartOptions) *client.Sandbox {
	d.n.t.Helper()
	return must1(d.Claim(context.Background(), ref, opts))(d.n.t)
}

// get returns "STATUS: BODY".
func (d *nodeDaemon) get(path string) string {
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return unixsock.Dial(d.n.dirs.DaemonSocket())
	}}}
	reply, err := web.Get("http://daemon" + path)
	fatal.If(d.n.t, err)
	defer reply.Body.Close()
	return http.StatusText(reply.StatusCode) + ": " + string(must1(io.ReadAll(reply.Body))(d.n.t))
}

// shell is node.sh through the daemon.
func shell(t *testing.T, s *client.Sandbox, script string) string {
	t.Helper()
	var out bytes.Buffer
	exit, err := s.Exec(t.Context(), host.Command{Argv: []string{"/bin/sh", "-ec", script}, Stdout: &out, Stderr: &out})
	if err != nil || exit.Code != 0 {
		t.Fatalf("%s: status %d, %v\n%s", script, exit.Code, err, &out)
	}
	return strings.TrimSpace(out.String())
}

// isGone counts a process that nobody has reaped yet as gone.
func isGone(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err != nil || bytes.Contains(stat, []byte(") Z "))
}

// outputWatcher is told of each piece of a command's output.
type outputWatcher func([]byte)

func (w outputWatcher) Write(p []byte) (int, error) {
	w(p)
	return len(p), nil
}

// must1 is must for a call that has a result: must1(f())(t).
func must1[T any](result T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		fatal.If(t, err)
		return result
	}
}

func assertIs(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got error %v, want %v", err, want)
	}
}
