package machine_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/vm/machine"
)

func TestOnlyVMMsBelowTheDirectoryEnd(t *testing.T) {
	root := t.TempDir()
	if err := os.Symlink("/bin/sleep", root+"/qemu-system-test"); err != nil {
		t.Fatal(err)
	}
	start := func(program, dir string) *exec.Cmd {
		cmd := exec.Command(program, "600")
		cmd.Dir = filepath.Join(root, dir)
		if os.MkdirAll(cmd.Dir, 0o700) != nil || cmd.Start() != nil {
			t.Fatal("starting", program)
		}
		return cmd
	}
	want := map[*exec.Cmd]syscall.Signal{
		start(root+"/qemu-system-test", "dead/vm"): syscall.SIGKILL,
		start(root+"/qemu-system-test", "dead2"):   syscall.SIGTERM,
		start("/bin/sleep", "dead"):                syscall.SIGTERM,
	}
	machine.KillStrays(root + "/dead")
	for cmd, signal := range want {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
		if got := cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(); got != signal {
			t.Errorf("%s in %s: %v, want %v", cmd.Path, cmd.Dir, got, signal)
		}
	}
}
