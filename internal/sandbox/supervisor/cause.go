package supervisor

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/sandbox"
)

// consoleLines is how much of the console an ended sandbox's record keeps.
const consoleLines = 20

// ending is an error that knows its cause.
type ending struct {
	error
	cause sandbox.Cause
}

func (e ending) Unwrap() error { return e.error }

func causeOf(err error) sandbox.Cause {
	if e, ok := errors.AsType[ending](err); ok {
		return e.cause
	}
	return sandbox.CauseError
}

// diagnose says why a VMM ended by itself. Its supervisor is not its parent, and
// so has no exit status to go by.
func (s *supervisor) diagnose(err error) error {
	if s.vm.Err() == nil {
		return err // the guest broke the protocol, or only the channel failed
	}
	full := diskspace.Explain(err, s.spec.Dirs.Cache, s.spec.Dirs.Data)
	console := s.vm.Console().String()
	_, panicked, _ := strings.Cut(console, "Kernel panic - not syncing: ")
	panicked, _, _ = strings.Cut(panicked, "\n")
	switch last := s.vm.Console().Lines(3); {
	case strings.Contains(panicked, " memory"):
		return ending{fmt.Errorf("it ran out of memory, with %s: raise the recipe's memory\n%w", units.FormatSize(s.spec.Bundle.Config.Machine.Memory), err), sandbox.CauseMemory}
	case errors.Is(full, syscall.ENOSPC):
		return ending{full, sandbox.CauseDisk}
	case panicked != "":
		return ending{err, sandbox.CausePanic}
	case strings.Contains(last, "reboot: ") || strings.Contains(last, "sysrq: Resetting"):
		return ending{fmt.Errorf("the guest shut itself down\n%w", err), sandbox.CauseShutdown}
	case s.vm.OutOfMemory():
		return ending{fmt.Errorf("the host ran out of memory, and its kernel killed the VMM\n%w", err), sandbox.CauseMemory}
	}
	return ending{fmt.Errorf("its VMM was killed from outside, or crashed\n%w", err), sandbox.CauseKilled}
}

// oomKills counts the processes that the host's kernel has killed for lack of memory.
func oomKills() string {
	stats, _ := os.ReadFile("/proc/vmstat") // without it, no kill is put down to memory
	_, count, _ := strings.Cut(string(stats), "\noom_kill ")
	count, _, _ = strings.Cut(count, "\n")
	return count
}
