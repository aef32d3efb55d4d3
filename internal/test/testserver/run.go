package testserver

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

// Run starts a server, and returns when it is ready, or with its output if it ends
// first. stop kills it, as the test's end does.
func Run(t testing.TB, cmd *exec.Cmd, ready func() bool) (stop func(), failure string) {
	t.Helper()
	p, logPath := &process{cmd: cmd, exited: make(chan struct{})}, filepath.Join(t.TempDir(), "server.log")
	if err := p.start(logPath); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.stop)
	giveUp := time.AfterFunc(5*time.Minute, p.stop)
	defer giveUp.Stop()
	for !ready() {
		select {
		case <-p.exited:
			log, _ := os.ReadFile(logPath)
			return nil, cmd.String() + " did not start:\n" + string(log)
		case <-time.After(50 * time.Millisecond):
		}
	}
	return p.stop, ""
}
