// Command sbxagent is PID 1 in every guest. sbxbuild puts it in the initramfs;
// it is never run on a host.
package main

import (
	"fmt"
	"os"

	"github.com/sbxkit/sbxkit/internal/guest/agent"
	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
)

func main() {
	switch args := os.Args; {
	case args[0] == proc.InitName && len(args) > 3:
		fail(proc.BecomeInit(args[1:]))
	case args[0] == proc.AgentPath && len(args) > 1: // the kernel wants a module
		if err := agent.Modprobe(args[len(args)-1]); err != nil {
			fail(err)
		}
		return
	case os.Getpid() != 1:
		fmt.Fprintln(os.Stderr, "sbxagent runs only as PID 1 of a guest: keep it beside sbxbuild, which puts it there")
		os.Exit(2)
	}
	// When PID 1 ends, the kernel panics and the VM stops.
	fail(agent.Run())
}

func fail(err error) {
	fmt.Fprintln(os.Stderr, "sbxagent:", err)
	os.Exit(1)
}
