// Command lab runs a command in a machine that QEMU emulates with AMD-V, where
// a real Firecracker works. It never touches the host's /dev/kvm, and never
// runs Firecracker on the host. scripts/lab builds and starts it.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/lab"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
)

// exitSkipped is the status by which a test says that it could not run.
const exitSkipped = 77

func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "lab: "+format+"\n", args...) }

func main() {
	// The parent-death signal of QEMU and virtiofsd follows the thread that starts them.
	runtime.LockOSThread()
	if len(os.Args) < 2 || os.Args[1] == "-h" || os.Args[1] == "--help" {
		logf("usage: scripts/lab COMMAND [ARGUMENT...]")
		os.Exit(cli.ExitInvalid)
	}
	_, err := platform.FirecrackerPaths()
	tools, missing := findTools()
	if err := errors.Join(err, missing); err != nil {
		logf("skipped: %v", err)
		os.Exit(exitSkipped)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	status, err := run(ctx, tools, os.Args[1:])
	switch {
	case ctx.Err() != nil:
		status = cli.ExitInterrupted
	case err != nil:
		logf("%v", err)
		status = cli.ExitSandbox
	}
	stop()
	os.Exit(status)
}

func run(ctx context.Context, tools tools, argv []string) (int, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return 0, err
	}
	kernels := filepath.Join(cache, "sbxkit", "kernels")
	job, err := newJob(ctx, argv, kernels)
	if err != nil {
		return 0, err
	}
	k, err := kernel.LoadWith(ctx, os.Getenv("SBX_LAB_KERNEL"), kernels, []string{"virtiofs", "kvm_amd"}, logging.New(logf))
	if err != nil {
		return 0, err
	}
	m, err := boot(ctx, tools, k)
	if err != nil {
		return 0, err
	}
	status, err := runJob(m.port, job, 30*lab.Pulse)
	if console := m.stop(); err != nil {
		return 0, fmt.Errorf("the machine ended before the command did: %w\n%s", err, console)
	}
	return status, nil
}

func newJob(ctx context.Context, argv []string, kernels string) (lab.Job, error) {
	dir, err := syscall.Getwd()
	if err != nil {
		return lab.Job{}, err
	}
	// Unpacking a kernel in the lab would take minutes.
	guest, err := kernel.Load(ctx, "", kernels, logging.New(logf))
	if err != nil {
		return lab.Job{}, err
	}
	env := append(os.Environ(), "SBX_LAB=1", "TMPDIR="+lab.TempDir, "GOTMPDIR="+lab.TempDir, "SBX_KERNEL="+guest.Path)
	return lab.Job{Argv: argv, Env: env, Dir: dir}, nil
}

// runJob sends the job, and copies its output until its status comes. A frozen
// machine takes the job's own timeouts with it, so its silence has a limit here.
func runJob(port *os.File, job lab.Job, silence time.Duration) (int, error) {
	if err := json.NewEncoder(port).Encode(job); err != nil {
		return 0, err
	}
	for events := json.NewDecoder(port); ; {
		var event lab.Event
		if err := port.SetReadDeadline(time.Now().Add(silence)); err != nil {
			return 0, err
		}
		switch err := events.Decode(&event); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return 0, fmt.Errorf("it froze, and gave no sign of life for %v: run the command again", silence)
		case err != nil:
			return 0, err
		}
		if event.Status != nil {
			return *event.Status, nil
		}
		_, _ = os.Stdout.Write(event.Stdout)
		_, _ = os.Stderr.Write(event.Stderr)
	}
}
