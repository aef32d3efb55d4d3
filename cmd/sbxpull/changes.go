package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
)

func init() {
	var tarFile string
	cmd := &cobra.Command{
		Use:               "changes ID",
		Short:             "List what a sandbox changed in its writable project, or write it as a tar",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: cli.OnFirst(findSandbox, func(cmd *cobra.Command, sandbox *host.Sandbox, _ []string) error {
			switch {
			case tarFile == "-":
				return toStdout(cmd, func(w io.Writer) error { return sandbox.ExportChanges(cmd.Context(), w) })
			case tarFile != "":
				if err := atomicfile.Write(tarFile, func(f *os.File) error { return sandbox.ExportChanges(cmd.Context(), f) }); err != nil {
					return err
				}
				return cli.Print(cmd, map[string]string{"tar": tarFile}, func(io.Writer) {})
			}
			changes, err := sandbox.Changes(cmd.Context())
			if err != nil {
				return err
			}
			return cli.Print(cmd, changes, func(w io.Writer) {
				for _, c := range changes {
					printChange(w, c)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&tarFile, "tar", "", "write the changed files to `FILE`, or to stdout with -; .wh.NAME marks a deletion")
	root.AddCommand(cmd)
}

func printChange(w io.Writer, c host.Change) {
	if c.Dir {
		c.Path += "/"
	}
	// A name with a line end or an escape in it must not pass for anything else.
	if quoted := strconv.Quote(c.Path); quoted[1:len(quoted)-1] != c.Path {
		c.Path = quoted
	}
	fmt.Fprintln(w, strings.ToUpper(string(c.Kind[:1])), c.Path)
}

// toStdout writes a tar to stdout, unless that is a terminal.
func toStdout(cmd *cobra.Command, write func(io.Writer) error) error {
	if terminal.Is(os.Stdout) {
		return cli.Usagef("a tar is not for a terminal: send it to a file or a pipe")
	}
	return write(cmd.OutOrStdout())
}
