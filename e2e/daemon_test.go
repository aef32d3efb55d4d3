package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func TestDaemonAPI(t *testing.T) {
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	d := n.serve(ref, 1)
	warm := d.warm()[0]
	server := newGreeter(t)
	project := writeTree(t, map[string]string{"main.go": "package main\n"})
	t.Setenv("ONLY_HERE", "from the client")
	s := d.claim(ref, host.StartOptions{
		Env: []string{"JOB=7"}, Allow: []string{server.entry}, Secrets: []host.Secret{{ID: "token", Env: "ONLY_HERE"}},
		Project: project, ProjectWritable: true, State: "work", StateSize: 64 << 20, TTL: time.Hour,
	})
	assertEqual(t, "the claimed sandbox", s.ID(), warm.ID)

	t.Run("every control applies on a claim", func(t *testing.T) {
		got := shell(t, s, "echo $JOB $(hostname) $(cat /run/secrets/token /project/main.go); touch /state/x /project/new; wget -qO- "+server.url)
		assertEqual(t, "output", got, "7 "+s.ID()+" from the clientpackage main\nhello")
		changes, err := s.Changes(ctx)
		assertEqual(t, "changes", fmt.Sprint(changes, err), "[{new added false}] <nil>")
		var archive bytes.Buffer
		fatal.If(t, s.ExportChanges(ctx, &archive))
		assertEqual(t, "exported change", must1(tar.NewReader(&archive).Next())(t).Name, "new")
	})
	t.Run("exec", func(t *testing.T) { testExecThroughDaemon(t, s) })
	t.Run("files", func(t *testing.T) {
		const name = "new dir/a&b=#.sh"
		fatal.If(t, s.WriteFile(ctx, name, []byte("#!/bin/sh\necho ran"), 0o750))
		assertEqual(t, "script", shell(t, s, "stat -c '%a %U' '"+name+"'; './"+name+"'"), "750 user\nran")
		var archive bytes.Buffer
		fatal.If(t, s.CopyOut(ctx, "new dir", &archive))
		fatal.If(t, s.CopyIn(ctx, "/tmp/copy", &archive))
		assertEqual(t, "copy", string(must1(s.ReadFile(ctx, "/tmp/copy/a&b=#.sh", 18))(t)), "#!/bin/sh\necho ran")
		for _, files := range []interface {
			ReadFile(context.Context, string, int64) ([]byte, error)
			WriteFile(context.Context, string, []byte, fs.FileMode) error
		}{s, must1(n.host().Sandbox(s.ID()))(t)} {
			content := fmt.Appendf(nil, "%T", files)
			fatal.If(t, files.WriteFile(ctx, "both", content, 0o600))
			assertEqual(t, "content", string(must1(files.ReadFile(ctx, "both", 1<<40))(t)), string(content))
			_, err := files.ReadFile(ctx, "both", 3)
			assertContains(t, fmt.Sprint(err), "larger than 3 bytes")
			assertIs(t, files.WriteFile(ctx, "/tmp/", nil, 0o600), host.ErrInvalidOption)
		}
		assertIs(t, s.CopyOut(ctx, "/missing", io.Discard), fs.ErrNotExist)
	})
	t.Run("ports", func(t *testing.T) {
		port := must1(s.Forward(ctx, host.Port{Guest: 8080}))(t)
		for _, conn := range []net.Conn{must1(s.Dial(ctx, 8080))(t), must1(net.Dial("tcp", port.Address))(t)} {
			fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
			assertContains(t, string(must1(io.ReadAll(conn))(t)), "served")
			conn.Close()
		}
		_, err := s.Dial(ctx, 9)
		assertIs(t, err, syscall.ECONNREFUSED)
	})
	t.Run("status", func(t *testing.T) {
		d.waitFull()
		assertEqual(t, "listed", len(must1(d.Sandboxes(ctx))(t)), 1)
		assertEqual(t, "readiness", d.get("/readyz"), http.StatusText(http.StatusOK)+": ready\n")
		assertContains(t, d.get("/metrics"), `sbx_sandboxes{state="running"} 1`, `sbx_pool_hits_total{template="`+ref+`"} 1`)
	})
	t.Run("time-to-live", func(t *testing.T) {
		fatal.If(t, s.SetTTL(ctx, time.Millisecond))
		eventually(t, "the sandbox has expired", func() bool { return must1(d.Sandbox(ctx, s.ID()))(t).Info().State == host.StateFailed })
		_, err := s.Exec(ctx, host.Command{Argv: []string{"true"}})
		assertIs(t, err, host.ErrStopped)
		fatal.If(t, errors.Join(s.Stop(ctx), s.Stop(ctx)))
		assertEqual(t, "listed", len(must1(d.Sandboxes(ctx))(t)), 0)
	})
}

func testExecThroughDaemon(t *testing.T, s *client.Sandbox) {
	ctx := t.Context()
	data := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	var stdout, stderr bytes.Buffer
	exit := must1(s.Exec(ctx, host.Command{Argv: []string{"sh", "-c", "cat; echo end >&2; exit 3"}, Stdin: bytes.NewReader(data), Stdout: &stdout, Stderr: &stderr}))(t)
	assertEqual(t, "echoed, stderr and status", fmt.Sprint(bytes.Equal(stdout.Bytes(), data), stderr.String(), exit.Code), "trueend\n3")

	unread := must1(s.Exec(ctx, host.Command{Argv: []string{"true"}, Stdin: rand.NewChaCha8([32]byte{})}))(t)
	assertEqual(t, "status with endless input", unread.Code, 0)
	_, err := s.Exec(ctx, host.Command{Argv: []string{"no-such-program"}})
	assertIs(t, err, fs.ErrNotExist)
	_, err = s.Exec(ctx, host.Command{Argv: []string{"yes"}, MaxOutput: 1000})
	assertIs(t, err, host.ErrOutputLimit)

	// Output comes while the command runs, and a signal goes the other way.
	signals := make(chan syscall.Signal, 1)
	stdout.Reset()
	exit = must1(s.Exec(ctx, host.Command{
		Argv: []string{"sh", "-c", "stty size; exec sleep 600"}, Signals: signals,
		Terminal: &host.Terminal{Size: host.WindowSize{Rows: 11, Cols: 77}},
		Stdout: outputWatcher(func(p []byte) {
			if stdout.Write(p); strings.HasSuffix(stdout.String(), "\n") {
				signals <- syscall.SIGTERM
			}
		}),
	}))(t)
	assertEqual(t, "terminal and status", fmt.Sprint(stdout.String(), exit.Code), "11 77\r\n143")

	leaving, leave := context.WithCancel(ctx)
	_, err = s.Exec(leaving, host.Command{
		Argv: []string{"sh", "-c", "echo $$ > /tmp/pid; echo up; exec sleep 600"}, Stdin: rand.NewChaCha8([32]byte{}),
		Stdout: outputWatcher(func([]byte) { leave() }),
	})
	assertIs(t, err, context.Canceled)
	eventually(t, "a command whose client left is killed", func() bool { return shell(t, s, "[ -d /proc/$(cat /tmp/pid) ] || echo gone") == "gone" })
}

func TestDaemonRollsWithoutAFailedClaim(t *testing.T) {
	n, ctx := newNode(t), t.Context()
	store := t.TempDir()
	ref := "file://" + store + "/app:stable"
	n.ok("sbxbuild", "copy", hooked.ref(t), ref)
	d := n.serve(ref, 1, "--interval", "1s")
	old := d.pool().Digest

	_, err := d.Claim(ctx, ref, host.StartOptions{Env: []string{"HOOK_FAILS=1"}})
	assertContains(t, fmt.Sprint(err), "the hook says no")
	d.waitFull()
	first := d.claim(ref, host.StartOptions{Env: []string{"JOB_KEY=mine"}})
	assertEqual(t, "what on_restore saw", shell(t, first, "cat /tmp/hook"), "mine")

	publish := n.command("sbxbuild", "copy", busybox.ref(t), ref)
	fatal.If(t, publish.Start())
	seen := map[string]bool{first.ID(): true}
	eventually(t, "claims get the new version", func() bool {
		s := d.claim(ref, host.StartOptions{})
		assertEqual(t, "handed out before", seen[s.ID()], false)
		seen[s.ID()] = true
		fatal.If(t, s.Stop(ctx))
		return s.Info().Digest != old
	})
	fatal.If(t, publish.Wait())
	assertEqual(t, "a sandbox of the old version", shell(t, first, "echo runs on"), "runs on")

	removeAll(t, store)
	eventually(t, "the lost store is reported", func() bool { return d.pool().Error != "" })
	d.stop(syscall.SIGTERM)
	d = n.serve(ref, 1)
	assertEqual(t, "with no store, after a restart", shell(t, d.claim(ref, host.StartOptions{}), "cat /tmp/warmed"), "warm")
}

func TestDaemonAfterACrash(t *testing.T) {
	n, ref := newNode(t), busybox.ref(t)
	d := n.serve(ref, 1)
	fatal.If(t, syscall.Kill(d.warm()[0].VMMPID, syscall.SIGKILL))
	kept, lost := d.claim(ref, host.StartOptions{}), d.claim(ref, host.StartOptions{})
	d.waitFull()
	warm := d.warm()[0]

	d.stop(syscall.SIGKILL)
	fatal.If(t, syscall.Kill(lost.Info().PID, syscall.SIGKILL))
	assertEqual(t, "with the daemon down", n.sh(kept.ID(), "hostname"), kept.ID())
	n.serve(ref, 0)
	assertEqual(t, "through the next daemon", shell(t, kept, "hostname"), kept.ID())
	eventually(t, "the warm sandbox and the killed one are cleaned up", func() bool {
		left, _ := os.ReadDir(n.dirs.Sandboxes())
		return len(left) == 1 && isGone(warm.VMMPID)
	})
	assertEqual(t, "the killed sandbox", must1(d.Sandbox(t.Context(), lost.ID()))(t).Info().State, host.StateFailed)
}

func TestCLIUsesTheDaemon(t *testing.T) {
	n, ref := newNode(t), busybox.ref(t)
	d := n.serve(ref, 1, "--lazy")
	eventually(t, "the pool has moved to whole files", func() bool { return !must1(d.Refresh(t.Context()))(t)[0].Lazy })
	d.waitFull()
	warm := d.warm()[0]

	key := filepath.Join(t.TempDir(), "other")
	n.ok("sbxbuild", "keygen", key)
	n.fails("untrusted", "sbxpull", "start", "--key", key+".pub", ref)

	run := n.command("sbxpull", "run", "--secret", "id=piped,src=/dev/stdin", ref, "--", "sh", "-c", "echo $(hostname) $(cat /run/secrets/piped); sleep 600")
	run.Stdin = strings.NewReader("once")
	output := must1(run.StdoutPipe())(t)
	fatal.If(t, run.Start())
	var id, secret string
	must1(fmt.Fscan(output, &id, &secret))(t)
	assertEqual(t, "sandbox and secret", id+" "+secret, warm.ID+" once")

	d.stop(syscall.SIGTERM)
	assertEqual(t, "a run, after the daemon has stopped", n.sh(id, "echo alive"), "alive")
	fatal.If(t, run.Process.Kill())
	_ = run.Wait() // it was killed
	n.assertNoSandboxes()
}
