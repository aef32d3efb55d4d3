// Command sbxgate serves sandboxes to remote callers.
package main

import (
	"errors"
	"os"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

// root gets its subcommands from the init function of each one's file.
var root = &cobra.Command{
	Use:   "sbxgate",
	Short: "Serve sandboxes to E2B's SDKs and to MCP clients",
}

func main() {
	cobra.OnInitialize(func() {
		// Builds run in this process. Under a cgroup's cap, their garbage must not double the heap.
		_, _ = memlimit.Set(memlimit.WithRatio(0.7)) // with no cap to read, there is none to heed
	})
	os.Exit(cli.Main(root, exitCode))
}

func exitCode(err error) int {
	if errors.Is(err, host.ErrInvalidOption) {
		return cli.ExitInvalid
	}
	return cli.ExitFailure
}
