// Command sbxpull pulls templates and restores sandboxes from them.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/cli"
)

// root gets its subcommands from the init function of each one's file.
var root = &cobra.Command{
	Use:   "sbxpull",
	Short: "Pull warm microVM templates and restore sandboxes from them",
}

func main() { os.Exit(cli.Main(root, exitCode)) }

func exitCode(error) int { return cli.ExitFailure }
