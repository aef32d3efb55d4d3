package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
)

func newPruneCommand() *cobra.Command {
	opts := registry.PruneOptions{Grace: registry.DefaultGrace}
	var all bool
	cmd := &cobra.Command{
		Use:   "prune [REF...] --keep-last N --keep-within DURATION",
		Short: "Delete old builds and the packs that nothing uses",
		Long: `Delete old builds in each REF's repository, or else of every local template, and
then the packs that nothing uses. It is safe beside a push.

A build stays if a tag names it, or if either --keep option keeps it. An OCI
registry frees the packs only when its own garbage collector runs.`,
		Example: "  sbxbuild prune s3://bucket/templates/chromium --keep-last 5 --keep-within 14d --dry-run",
		RunE: func(cmd *cobra.Command, args []string) error {
			if opts.KeepLast < 0 {
				return cli.Usagef("--keep-last cannot be negative")
			}
			if opts.Grace == 0 {
				opts.Grace = -1
			}
			references, err := repositories(cmd, args, func(root string, below []string) error {
				if all {
					return nil
				}
				return cli.Usagef("%s is the root of a store, not a template: add --all to prune all %d in it, or name one:\n  %s",
					root, len(below), strings.Join(below[:min(len(below), 20)], "\n  "))
			})
			if err != nil {
				return err
			}
			prune := func(store registry.Store) (deletion, error) {
				result, err := registry.Prune(cmd.Context(), store, opts)
				return deletion{store.Ref().Repository(), result}, err
			}
			return deleteInEach(cmd, references, prune, func(w io.Writer, d deletion) { printPruned(w, d, opts.DryRun) })
		},
	}
	cmd.Flags().IntVar(&opts.KeepLast, "keep-last", 0, "keep the newest `N` builds of each variant")
	cmd.Flags().Var(cli.Duration(&opts.KeepWithin), "keep-within", "keep the builds pushed within this time, such as 14d")
	cmd.Flags().Var(cli.Duration(&opts.Grace), "grace", "spare blobs that no build has listed yet until they are this old")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "list what would be deleted")
	cmd.Flags().BoolVar(&all, "all", false, "let REF be the root of a store, and prune every template in it")
	cmd.MarkFlagsOneRequired("keep-last", "keep-within")
	return cmd
}

func printPruned(w io.Writer, d deletion, dryRun bool) {
	verb := "deleted"
	if dryRun {
		verb = "would delete"
	}
	for _, build := range d.Builds {
		fmt.Fprintf(w, "%s %s:%s\n", verb, d.Ref, build)
	}
	fmt.Fprintf(w, "%s: %s %d of %d builds", d.Ref, verb, len(d.Builds), len(d.Builds)+d.Kept)
	if len(d.Blobs) > 0 {
		fmt.Fprintf(w, " and %s of blobs", units.FormatSize(d.Freed))
	}
	if d.Spared > 0 {
		fmt.Fprintf(w, "; %s is unused but within --grace", units.FormatSize(d.Spared))
	}
	fmt.Fprintln(w)
	noteVersions(w, d)
}

func noteVersions(w io.Writer, d deletion) {
	if d.Versioned {
		fmt.Fprintln(w, "the bucket is versioned, so that space is still billed until a lifecycle rule expires noncurrent versions")
	}
}
