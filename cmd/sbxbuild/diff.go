package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/report"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func newDiffCommand() *cobra.Command {
	var summary bool
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Show what changed from one template to another",
		Long: `Show the settings, Debian packages and files that differ between the images of two
templates, and the bytes that a host with A must fetch for B. No pack is read.

` + refHelp,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			a, errA := parseRef(cmd, args[0])
			b, errB := parseRef(cmd, args[1])
			if err := errors.Join(errA, errB); err != nil {
				return err
			}
			d, err := builder.Diff(cmd.Context(), a, b, builder.DiffOptions{})
			if err != nil {
				return err
			}
			return cli.Print(cmd, d, func(w io.Writer) {
				printChanges(w, "settings", d.Settings, summary)
				printChanges(w, "packages", d.Packages, summary)
				printChanges(w, "files", d.Files, summary)
				fmt.Fprintf(w, "a host with %s fetches %s\n", a, units.FormatSize(d.Fetch))
			})
		},
	}
	cmd.Flags().BoolVar(&summary, "summary", false, "count the changes without listing them")
	return cmd
}

func printChanges(w io.Writer, title string, changes []builder.Change, summary bool) {
	fmt.Fprintf(w, "%s: %s\n", title, report.Count(changes))
	if summary {
		return
	}
	signs := map[builder.ChangeKind]string{builder.Added: "+", builder.Removed: "-", builder.Changed: "~"}
	for _, c := range changes {
		fmt.Fprintf(w, "  %s %s  %s\n", signs[c.Kind], report.Line(c.Name), report.Detail(c))
	}
}
