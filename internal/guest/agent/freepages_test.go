package agent

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// A program inherits the CPUs of the thread that starts it.
func TestWipingLeavesItsThreadOnEveryCPU(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.CPUSet
	if err := unix.SchedGetaffinity(0, &before); err != nil {
		t.Fatal(err)
	}
	wipeFreePages()
	if err := unix.SchedGetaffinity(0, &after); err != nil || after != before {
		t.Errorf("it may run on %d CPUs of %d: %v", after.Count(), before.Count(), err)
	}
}
