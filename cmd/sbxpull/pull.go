package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func init() {
	cmd := &cobra.Command{
		Use:   "pull REF",
		Short: "Download a template, or bring a cached tag up to date",
		Args:  cobra.ExactArgs(1),
		RunE: cli.With(openHost, func(cmd *cobra.Command, h *host.Host, args []string) error {
			t, err := h.Pull(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return cli.Print(cmd, t, func(w io.Writer) { printPulled(w, t) })
		}),
	}
	addHostFlags(cmd)
	root.AddCommand(cmd)
}

func printPulled(w io.Writer, t *host.Template) {
	state := "downloaded " + units.FormatSize(t.Downloaded)
	if t.Stale {
		state = "from the cache: the store was not reached"
	} else if t.Cached && t.Previous != "" {
		state = fmt.Sprintf("already cached; the tag moved from %.19s", t.Previous)
	} else if t.Cached {
		state = "up to date"
	}
	fmt.Fprintf(w, "%s\t%s\t%s\n", t.Ref, t.Digest, state)
}
