package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
)

// deletion is what rm or prune did in one repository.
type deletion struct {
	Ref string `json:"ref"`
	*registry.PruneResult
}

func newRmCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "rm REF...",
		Short: "Delete tags or builds",
		Long: `Delete a tag. A local template's space is freed at once; elsewhere the build
stays until it is pruned.

Given a build's tag or a digest, delete that build, unless another tag needs it.`,
		Example: "  sbxbuild rm chromium:dev",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			remove := func(store registry.Store) (deletion, error) {
				result, err := registry.Remove(cmd.Context(), store, store.Ref().TagOrDigest())
				return deletion{store.Ref().String(), result}, err
			}
			return deleteInEach(cmd, args, remove, func(w io.Writer, d deletion) {
				fmt.Fprintf(w, "removed %s", d.Ref)
				if d.Freed > 0 {
					fmt.Fprintf(w, ", freeing %s", units.FormatSize(d.Freed))
				}
				fmt.Fprintln(w)
				noteVersions(w, d)
			})
		},
	}
}

// deleteInEach checks every reference before it deletes anything, goes on after
// a failure, and reports all that was done.
func deleteInEach(cmd *cobra.Command, references []string, do func(registry.Store) (deletion, error), text func(io.Writer, deletion)) error {
	stores := make([]registry.Store, len(references))
	for i, reference := range references {
		var err error
		if stores[i], err = openStore(cmd, reference); err != nil {
			return err
		}
	}
	var failures error
	done := []deletion{}
	for _, store := range stores {
		d, err := do(store)
		if failures = errors.Join(failures, err); err == nil {
			done = append(done, d)
		}
	}
	return errors.Join(failures, cli.Print(cmd, done, func(w io.Writer) {
		for _, d := range done {
			text(w, d)
		}
	}))
}
