package e2e

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/host"
)

func TestExec(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	envFile := writeTree(t, map[string]string{"env": "\ufeffFROM_FILE=yes\r\nLEVEL=file\r\n"}) + "/env"
	id := n.start(busybox.ref(t), "--env-file", envFile, "-e", "LEVEL=restore").ID
	sandbox, err := n.host().Sandbox(id[:6])
	if err != nil {
		t.Fatal(err)
	}

	t.Run("the image's settings hold", func(t *testing.T) {
		got := n.in(t).sh(id, `echo "$MOTTO|$PATH|$HOME|$PWD|$(id -u):$(id -G)|$(greet)|$FROM_FILE $LEVEL"`)
		assertEqual(t, "settings", got, motto+"|/opt/kit/bin:/bin|/home/user|/home/user|1000:1000 2000|hello|yes restore")
	})
	t.Run("a command's settings win", func(t *testing.T) {
		got := n.in(t).sh(id, `echo "$LEVEL $HOME $PWD $(id -u):$(id -G)"`, "-e", "LEVEL=command", "-u", "root:extra", "-w", "/srv")
		assertEqual(t, "settings", got, "command /root /srv 0:2000")
	})
	t.Run("the system is there", func(t *testing.T) {
		got := n.in(t).sh(id, `cat /tmp/warmed /tmp/baked; stat -c %a /tmp /dev/shm; wget -qO- http://localhost:8080/ >/dev/stdout
			test -e /proc/self/status -a -e /sys/kernel -a -c /dev/null -a -c /dev/pts/ptmx -a -e /sys/fs/cgroup/cgroup.procs`)
		assertEqual(t, "output", got, "warm\nbaked\n1777\n1777\nserved")
	})
	t.Run("streams and status", func(t *testing.T) {
		input := make([]byte, 1<<20) // several times a stream's window
		_, _ = rand.NewChaCha8([32]byte{}).Read(input)
		n := n.in(t)
		cmd := n.command("sbxpull", "exec", id, "--", "sh", "-c", `cat; printf %s "$0" >&2; exit 42`, "not UTF-8: \xff")
		cmd.Stdin = bytes.NewReader(input)
		r := n.finish(cmd)
		assertEqual(t, "stdout is stdin", r.stdout == string(input), true)
		assertEqual(t, "stderr", r.stderr, "not UTF-8: \xff")
		assertEqual(t, "status", r.code, 42)
	})
	t.Run("failures to run", func(t *testing.T) {
		n := n.in(t)
		assertEqual(t, "not found", n.fails("not in the guest's PATH", "sbxpull", "exec", id, "--", "nothing").code, 127)
		assertEqual(t, "not executable", n.fails("permission denied", "sbxpull", "exec", id, "--", "/tmp/baked").code, 126)
		assertEqual(t, "no user", n.fails(`user "ghost"`, "sbxpull", "exec", "-u", "ghost", id, "--", "true").code, 125)
		assertEqual(t, "bad port", n.fails("junk", "sbxpull", "run", "-p", "junk", "any").code, 2)
		assertEqual(t, "no env file", n.fails("absent", "sbxpull", "exec", "--env-file", "absent", id, "--", "true").code, 2)
		assertEqual(t, "no sandbox", n.fails("no such sandbox", "sbxpull", "exec", "zzz", "--", "true").code, 125)
	})
	t.Run("what is left running stays, and is reaped", func(t *testing.T) {
		n := n.in(t)
		pid := n.sh(id, `(until [ -e go ]; do echo noise; sleep 0.2; done; touch went) >&2 & echo $!`)
		n.sh(id, `touch go; while [ -e /proc/`+pid+` ]; do sleep 0.2; done; test -e went`)
	})
	t.Run("output is bounded", func(t *testing.T) {
		r := n.in(t).fails("passed its limit", "sbxpull", "exec", "--max-output", "100KiB", id, "--", "yes")
		assertEqual(t, "bytes", len(r.stdout), 100<<10)
	})
	t.Run("a stalled reader holds up only its own command", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		r, w := io.Pipe()
		ended := make(chan error)
		go func() {
			_, err := sandbox.Exec(ctx, host.Command{Argv: []string{"yes", "stalled"}, Stdout: w})
			ended <- err
		}()
		if _, err := r.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		n.in(t).sh(id, "pidof yes")
		cancel()
		_ = r.Close()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want the context's error", err)
		}
		n.in(t).sh(id, "while pidof yes; do sleep 0.2; done")
	})
	t.Run("a signal passes unread input", func(t *testing.T) {
		signals := make(chan syscall.Signal, 1)
		exit, err := sandbox.Exec(t.Context(), host.Command{
			Argv: []string{"sh", "-c", "sleep 1; echo; exec sleep 999"}, Stdin: strings.NewReader(strings.Repeat("x", 4<<20)),
			Signals: signals, Stdout: writerFunc(func() { signals <- syscall.SIGTERM }),
		})
		if err != nil || exit.Code != 128+15 {
			t.Errorf("got %+v, %v", exit, err)
		}
	})
}

// writerFunc is called for each write.
type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

func TestRun(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	assertEqual(t, "the image's CMD", n.ok("sbxpull", "run", ref).stdout, "hello\n")
	r := n.try("sbxpull", "run", "--json", ref, "--", "sh", "-c", "echo out; echo err >&2; exit 3")
	assertEqual(t, "status", r.code, 3)
	assertContains(t, r.stdout, `"code": 3`, `"stdout": "out\n"`, `"stderr": "err\n"`)
	assertEqual(t, "ps", n.ok("sbxpull", "ps", "-aq").stdout, "")
}
