package main

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
)

func newLsCommand() *cobra.Command {
	var digests bool
	cmd := &cobra.Command{
		Use:     "ls [REF...]",
		Aliases: []string{"list"},
		Short:   "List tags and builds",
		Long:    "List the tags and builds of each REF's repository, newest first, or else of every local template.\nThe root of a store stands for the templates in it.",
		Example: "  sbxbuild ls\n  sbxbuild ls s3://bucket/templates/chromium",
		RunE: func(cmd *cobra.Command, args []string) error {
			references, err := repositories(cmd, args, nil)
			if err != nil {
				return err
			}
			entries := []registry.Entry{}
			for _, reference := range references {
				store, err := openStore(cmd, reference)
				if err != nil {
					return err
				}
				more, err := registry.List(cmd.Context(), store)
				if err != nil {
					return err
				}
				entries = append(entries, more...)
			}
			return cli.Print(cmd, entries, func(w io.Writer) { printEntries(w, entries, digests) })
		},
	}
	cmd.Flags().BoolVar(&digests, "digests", false, "show whole digests")
	return cmd
}

func printEntries(w io.Writer, entries []registry.Entry, wholeDigests bool) {
	fmt.Fprintln(w, "NAME\tTAGS\tBUILD\tDIGEST\tSIZE\tSIGNED\tFOR")
	for _, e := range entries {
		d, signed, what := string(e.Digest), "no", cmp.Or(strings.Join(e.Variants, "; "), "(not a template)")
		if !wholeDigests && d != "" {
			d = e.Digest.Encoded()[:12]
		}
		if e.Signed {
			signed = "yes"
		}
		if e.Damage != "" {
			what = "(damaged) " + e.Damage
		}
		what = strings.Trim(strconv.Quote(what), `"`) // a store's text must not drive the terminal
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", e.Ref.Name(), cmp.Or(strings.Join(e.Tags, ","), "-"),
			cmp.Or(e.BuildTag, "-"), cmp.Or(d, "-"), units.FormatSize(e.Size), signed, what)
	}
}
