// Command sbxpull pulls templates and restores sandboxes from them.
package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
)

// root gets its subcommands from the init function of each one's file.
var root = &cobra.Command{
	Use:   "sbxpull",
	Short: "Pull warm microVM templates and restore sandboxes from them",
}

func main() { os.Exit(cli.Main(root, exitCode)) }

func exitCode(err error) int {
	switch {
	case errors.Is(err, host.ErrInvalidOption):
		return cli.ExitInvalid
	case errors.Is(err, registry.ErrTemporary) || errors.Is(err, host.ErrNoRoom):
		return cli.ExitTemporary
	}
	return cli.ExitFailure
}
