package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() {
	var all, quiet bool
	var terms []string
	cmd := &cobra.Command{
		Use:   "ps",
		Short: "List sandboxes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			filter, err := sandbox.ParseFilter(terms...)
			if err != nil {
				return err
			}
			list, err := listSandboxes(cmd)
			if err != nil {
				return err
			}
			list = slices.DeleteFunc(list, func(s host.SandboxInfo) bool {
				return !filter.Match(s) || !all && !filter.ChoosesState() && s.State != host.StateRunning
			})
			named := slices.ContainsFunc(list, func(s host.SandboxInfo) bool { return s.Name != "" })
			return cli.Print(cmd, list, func(w io.Writer) {
				if !quiet {
					fmt.Fprintln(w, "ID\tTEMPLATE\tVMM\tAGE\tPORTS\tSTATE"+lastColumn(named, "NAME"))
				}
				for _, s := range list {
					if quiet {
						fmt.Fprintln(w, s.ID)
					} else {
						printSandbox(w, s, lastColumn(named, s.Name))
					}
				}
			})
		},
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also list those that are starting, wait in a pool, are paused, or ended lately")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only ids")
	cmd.Flags().StringArrayVarP(&terms, "filter", "f", nil, "list only those that match `TERM`: label=KEY[=VALUE], name=NAME, template=REF or state=STATE (repeatable)")
	root.AddCommand(cmd)
}

func lastColumn(shown bool, cell string) string {
	if !shown {
		return ""
	}
	return "\t" + cell
}

func printSandbox(w io.Writer, s host.SandboxInfo, more string) {
	var ports []string
	for _, p := range s.Ports {
		ports = append(ports, fmt.Sprintf("%s->%d", p.Address, p.Guest))
	}
	template, state := s.Template, string(s.State)
	if s.CachedTag {
		template += " (cached tag)"
	}
	if s.Cause == sandbox.CauseTTL {
		state = "expired"
	}
	if reason, _, _ := strings.Cut(s.Reason, "\n"); reason != "" {
		state += ": " + reason
	} else if !s.Expires.IsZero() {
		state += fmt.Sprintf(", for %v more", time.Until(s.Expires).Round(time.Second))
	}
	fmt.Fprintf(w, "%s\t%s\t%s\t%v\t%s\t%s%s\n", s.ID, template, s.VMM, time.Since(s.Started).Round(time.Second), strings.Join(ports, ","), state, more)
}
