// Package reexec runs part of the current program as a process of its own, so
// that a program that imports sbxkit needs no helper binary beside it.
package reexec

import (
	"os"
	"os/exec"
)

// Register runs main and exits if this process was started by Command(name).
// Call it from an init function.
func Register(name string, main func() int) {
	if len(os.Args) > 0 && os.Args[0] == name {
		os.Exit(main())
	}
}

// Command returns a command that runs what was registered under name.
func Command(name string, args ...string) *exec.Cmd {
	// /proc/self/exe still works after an upgrade has replaced the file.
	return &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{name}, args...)}
}
