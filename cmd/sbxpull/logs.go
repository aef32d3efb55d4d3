package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/printable"
)

func init() {
	root.AddCommand(&cobra.Command{
		Use:               "logs ID",
		Short:             "Print the end of a sandbox's console",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: cli.OnFirst(findSandbox, func(cmd *cobra.Command, sandbox *host.Sandbox, _ []string) error {
			console, err := sandbox.Console(cmd.Context())
			if kept := sandbox.Info().Console; err != nil && kept == "" {
				return err
			} else if err != nil { // it has ended, and the error says why
				reason, _, _ := strings.Cut(err.Error(), "\n")
				console, err = []byte(kept+"\n"), errors.New(reason)
			}
			return cmp.Or(cli.Print(cmd, map[string]string{"console": string(console)}, func(w io.Writer) {
				for line := range strings.Lines(string(console)) {
					fmt.Fprint(w, printable.Text(line))
				}
			}), err)
		}),
	})
}
