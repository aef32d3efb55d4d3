package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func init() {
	var (
		file     string
		deadline time.Duration
		strict   bool
	)
	cmd := &cobra.Command{
		Use:   "sync -f wanted.yaml",
		Short: "Bring this host to a list of templates",
		Long: `Resolve each tag in the list again, pull what is missing, and read it into the
page cache. The exit status is 0 only if every template can then be restored.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			wanted, err := host.ReadWanted(file)
			if err != nil {
				return &cli.ExitError{Code: cli.ExitInvalid, Err: err}
			}
			wanted.Deadline = cmp.Or(deadline, wanted.Deadline)
			h, err := openHost(cmd)
			if err != nil {
				return err
			}
			results, err := h.Sync(cmd.Context(), wanted)
			if err := errors.Join(err, printSynced(cmd, results)); err != nil {
				return err
			}
			for _, r := range results {
				if strict && r.Template.Stale {
					return &cli.ExitError{Code: cli.ExitTemporary, Err: fmt.Errorf("%s is cached, but its store was not reached", r.Ref)}
				}
			}
			return nil
		},
	}
	addHostFlags(cmd)
	cmd.Flags().StringVarP(&file, "file", "f", "wanted.yaml", "the list of templates")
	cmd.Flags().Var(cli.Duration(&deadline), "deadline", "give up after this long, in place of the file's deadline")
	cmd.Flags().BoolVar(&strict, "strict", false, "fail if a store cannot be reached, even for a cached template")
	root.AddCommand(cmd)
}

func printSynced(cmd *cobra.Command, results []host.SyncResult) error {
	type row struct {
		Ref string `json:"ref"`
		*host.Template
		Error string `json:"error,omitempty"`
	}
	rows := make([]row, len(results))
	for i, r := range results {
		if rows[i] = (row{Ref: r.Ref, Template: r.Template}); r.Err != nil {
			rows[i].Error = r.Err.Error()
		}
	}
	return cli.Print(cmd, rows, func(w io.Writer) {
		for _, r := range results {
			if r.Err != nil {
				fmt.Fprintf(w, "%s\t-\tfailed\n", r.Ref)
			} else {
				printPulled(w, r.Template)
			}
		}
	})
}
