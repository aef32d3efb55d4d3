// Package testserver starts real stores on loopback, for tests and benchmarks:
// MinIO, docker-registry, and a proxy that counts, slows and breaks traffic.
// Each ends with the test that started it.
package testserver

import (
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// process is a server that is a child of the test.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// startProcess runs the server that command makes for an address, and returns
// when it answers at path.
func startProcess(t testing.TB, path string, command func(addr string) *exec.Cmd) (*process, string) {
	t.Helper()
	logPath := filepath.Join(t.TempDir(), "server.log")
	for range 3 { // another test may take the port first
		addr := FreeAddress(t)
		p := &process{cmd: command(addr), exited: make(chan struct{})}
		fatal.If(t, p.start(logPath))
		t.Cleanup(p.stop)
		if p.answers("http://" + addr + path) {
			return p, addr
		}
		p.stop()
	}
	log, _ := os.ReadFile(logPath)
	t.Fatalf("the server did not start:\n%s", log)
	return nil, ""
}

func (p *process) start(logPath string) error {
	log, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer log.Close()
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // the signal comes when this thread ends
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // it only ever ends by being killed, or by failing to start
		}
		close(p.exited)
	}()
	return <-started
}

func (p *process) answers(url string) bool {
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 10 * time.Second}
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); {
		if resp, err := client.Get(url); err == nil {
			resp.Body.Close()
			if resp.StatusCode < http.StatusInternalServerError {
				return true
			}
		}
		select {
		case <-p.exited:
			return false
		case <-time.After(25 * time.Millisecond):
		}
	}
	return false
}

func (p *process) stop() {
	_ = p.cmd.Process.Kill() // it may have ended already
	<-p.exited
}

// FreeAddress returns a loopback address on which nothing listens now.
func FreeAddress(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	fatal.If(t, err)
	defer listener.Close()
	return listener.Addr().String()
}
