// Command sbxagent is PID 1 in every guest. sbxbuild puts it in the initramfs;
// it is never run on a host.
package main

import (
	"fmt"
	"os"

	"github.com/sbxkit/sbxkit/internal/guest/agent"
)

func main() {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "sbxagent runs only as PID 1 of a guest: keep it beside sbxbuild, which puts it there")
		os.Exit(2)
	}
	// When PID 1 ends, the kernel panics and the VM stops.
	fmt.Fprintln(os.Stderr, "sbxagent:", agent.Run())
	os.Exit(1)
}
