// Command sbxbuild builds warm microVM templates and publishes them.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/cli"
)

// root gets its subcommands from the init function of each one's file.
var root = &cobra.Command{
	Use:   "sbxbuild",
	Short: "Build warm microVM templates from OCI images and publish them",
}

func main() { os.Exit(cli.Main(root, exitCode)) }

func exitCode(error) int { return cli.ExitFailure }
