package confine

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
)

const confinedProcess = "confined"

func init() {
	reexec.Register(confinedProcess, func() int {
		own, _ := os.Open(os.DevNull)
		Hide()
		err := Filter(os.Args[1] == "jailed")
		dumpable, _ := unix.PrctlRetInt(unix.PR_GET_DUMPABLE, 0, 0, 0, 0)
		_, reopened := os.ReadFile(fmt.Sprintf("/proc/self/fd/%d", own.Fd()))
		fmt.Print(err, dumpable, reopened, errors.Is(exec.Command("true").Run(), unix.EPERM), unix.Unshare(unix.CLONE_FS) == nil)
		return 0
	})
}

func TestAConfinedProcessRunsNoProgram(t *testing.T) {
	for mode, want := range map[string]string{"plain": "<nil> 0 <nil> true false", "jailed": "<nil> 0 <nil> true true"} {
		if got, err := reexec.Command(confinedProcess, mode).CombinedOutput(); string(got) != want {
			t.Errorf("%s: got %q, %v; want %q", mode, got, err, want)
		}
	}
}
