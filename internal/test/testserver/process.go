// Package testserver starts real stores on loopback, for tests and benchmarks:
// MinIO, docker-registry, and a proxy that counts, slows and breaks traffic.
// Each ends with the test that started it.
package testserver

import (
	"net"
	"net/http"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// Run starts a server, and returns when it is ready, or with its output if it ends
// first. stop kills it, as the test's end does.
func Run(t testing.TB, cmd *exec.Cmd, ready func() bool) (stop func(), failure string) {
	t.Helper()
	var output printable.Tail
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay, cmd.SysProcAttr = &output, &output, time.Second, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		runtime.LockOSThread() // the signal comes when this thread ends
		started <- cmd.Start()
		_ = cmd.Wait() // it only ever ends by being killed, or by failing to start
	}()
	fatal.If(t, <-started)
	stop = func() {
		_ = cmd.Process.Kill() // it may have ended already
		<-exited
	}
	t.Cleanup(stop)
	defer time.AfterFunc(5*time.Minute, stop).Stop()
	for !ready() {
		select {
		case <-exited:
			return nil, cmd.String() + " did not start:\n" + output.String()
		case <-time.After(25 * time.Millisecond):
		}
	}
	return stop, ""
}

// serve runs the server that command makes for an address, and returns when it answers at path.
func serve(t testing.TB, path string, command func(addr string) *exec.Cmd) (stop func(), addr string) {
	t.Helper()
	client, failure := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 10 * time.Second}, ""
	answers := func() bool {
		resp, err := client.Get("http://" + addr + path)
		return err == nil && resp.Body.Close() == nil && resp.StatusCode < http.StatusInternalServerError
	}
	for range 3 { // another test may take the port first
		addr = FreeAddress(t)
		if stop, failure = Run(t, command(addr), answers); failure == "" {
			return stop, addr
		}
	}
	t.Fatal(failure)
	return nil, ""
}

// FreeAddress returns a loopback address on which nothing listens now.
func FreeAddress(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	fatal.If(t, err)
	defer listener.Close()
	return listener.Addr().String()
}
