// Command sbxbuild builds warm microVM templates and publishes them.
package main

import (
	"errors"
	"os"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
)

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "sbxbuild",
		Short: "Build warm microVM templates from OCI images and publish them",
		Long: `Build warm microVM templates from OCI images and publish them.

The exit status is 2 for a mistake in the flags, the recipe or its Dockerfile,
3 for a template that failed a gate, 75 for a fault that a retry may cure, 130
after an interrupt, and 1 for any other failure.`,
	}
	root.AddCommand(newBuildCommand(), newCopyCommand(), newDiffCommand(), withSelfTest(newDoctorCommand()), newImageCommand(), newInitCommand(),
		newInspectCommand(), newKeygenCommand(), newLintCommand(), newLsCommand(), newPruneCommand(), newPushCommand(),
		newRmCommand(), newRootfsCommand(), newSignCommand(), newTagCommand(), newVerifyCommand())
	return root
}

func main() {
	cobra.OnInitialize(func() {
		// Under a cgroup's cap, garbage must not double the heap. The rest is for buffers and a VMM.
		_, _ = memlimit.Set(memlimit.WithRatio(0.7)) // with no cap to read, there is none to heed
	})
	os.Exit(cli.Main(newRoot(), exitCode))
}

func exitCode(err error) int {
	switch {
	case errors.Is(err, registry.ErrTemporary) || errors.Is(err, errTimeout):
		return cli.ExitTemporary
	case errors.Is(err, builder.ErrInvalid) || errors.Is(err, recipe.ErrInvalid):
		return cli.ExitInvalid
	case errors.Is(err, builder.ErrGate):
		return cli.ExitGate
	}
	return cli.ExitFailure
}
