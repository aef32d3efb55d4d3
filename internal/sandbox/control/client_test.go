package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/sandbox"
)

const listenerProcess = "control-test-listener"

// The process stands in for a supervisor that never answers.
func init() {
	reexec.Register(listenerProcess, func() int {
		listener, err := unixsock.Listen(os.Args[1])
		if err != nil {
			return 1
		}
		defer listener.Close()
		fmt.Println()
		time.Sleep(time.Minute)
		return 0
	})
}

// living returns a client of a sandbox that lives until its lock is closed.
func living(t *testing.T) (c *Client, lock *os.File) {
	dirs, err := home.Find(t.TempDir())
	fatal.If(t, err)
	lock, err = state.Create(dirs, "")
	fatal.If(t, err)
	t.Cleanup(func() { lock.Close() })
	id := filepath.Base(lock.Name())
	fatal.If(t, state.Record{Dir: lock.Name(), Info: sandbox.Info{ID: id, PID: os.Getpid()}}.Write())
	c, err = Open(dirs, id)
	fatal.If(t, err)
	return c, lock
}

func listen(t *testing.T, c *Client) net.Listener {
	listener, err := unixsock.Listen(filepath.Join(c.dir, state.SocketFile))
	fatal.If(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func TestStopAsksEvenWithAnEndedContextAndNilMeansGone(t *testing.T) {
	c, lock := living(t)
	listener := listen(t, c)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for range 50 {
		if err := c.Stop(ctx); err == nil {
			t.Fatal("nil for a sandbox that lives")
		}
		conn, err := listener.Accept()
		fatal.If(t, err)
		var r Request
		if fatal.If(t, Receive(wire.NewMessages(conn), KindRequest, &r)); r.Method != MethodStop {
			t.Fatalf("it sent %+v", r)
		}
		conn.Close()
	}
	listener.Close()
	if err := c.Stop(ctx); err == nil {
		t.Fatal("nil for a sandbox that lives, and does not listen")
	}
	lock.Close()
	fatal.If(t, c.Stop(ctx))
}

// The record names this process, as one from another PID namespace might.
func TestStopKillsTheSocketsPeerAndNotTheRecordedProcess(t *testing.T) {
	c, lock := living(t)
	peer := reexec.Command(listenerProcess, filepath.Join(c.dir, state.SocketFile))
	peer.ExtraFiles = []*os.File{lock}
	out, err := peer.StdoutPipe()
	fatal.If(t, errors.Join(err, peer.Start(), lock.Close()))
	_, err = out.Read(make([]byte, 1))
	fatal.If(t, err)
	ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, errNoAnswer)
	defer cancel()
	if err := c.Stop(ctx); !strings.Contains(fmt.Sprint(err), "was killed") {
		t.Errorf("Stop: %v", err)
	}
	if err := peer.Wait(); !strings.Contains(fmt.Sprint(err), "killed") {
		t.Errorf("the peer ended with %v", err)
	}
}

func TestWithNoDescriptorsLeftNothingPassesForGone(t *testing.T) {
	c, _ := living(t)
	listen(t, c)
	var limit unix.Rlimit
	fatal.If(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	fatal.If(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	_, found := Open(c.dirs, c.id)
	errs := map[string]error{"Open": found, "Wait": c.Wait(t.Context()), "Stop": c.Stop(t.Context())}
	fatal.If(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	for name, err := range errs {
		if !errors.Is(err, unix.EMFILE) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestATetherOutlivesItsClient(t *testing.T) {
	c, _ := living(t)
	listener, accepted := listen(t, c), make(chan net.Conn, 1)
	go func() {
		conn, _ := listener.Accept()
		m := wire.NewMessages(conn)
		Reply(m, nil, Receive(m, KindRequest, new(Request)))
		accepted <- conn
	}()
	fatal.If(t, c.Tether(t.Context()))
	conn := <-accepted
	defer conn.Close()
	runtime.GC()
	runtime.GC()
	fatal.If(t, conn.SetDeadline(time.Now().Add(200*time.Millisecond)))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the tether gave %v", err)
	}
}

func TestAnOlderSupervisorIsNotAskedWhatItWouldDrop(t *testing.T) {
	c, _ := living(t)
	fatal.If(t, c.require("exec", "import", "export", "dial"))
	if err := c.require("exec", "exec.newer"); !errors.Is(err, sandbox.ErrRefused) || !strings.Contains(err.Error(), "exec.newer") {
		t.Errorf("got %v", err)
	}
}
