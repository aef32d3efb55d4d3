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

func init() { root.AddCommand(newPsCommand()) }

func newPsCommand() *cobra.Command {
	var all, quiet bool
	cmd := &cobra.Command{
		Use:   "ps",
		Short: "List sandboxes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			list, err := listSandboxes(cmd)
			if err != nil {
				return err
			}
			list = slices.DeleteFunc(list, func(s host.SandboxInfo) bool { return !all && s.State != host.StateRunning })
			return cli.Print(cmd, list, func(w io.Writer) {
				if !quiet {
					fmt.Fprintln(w, "ID\tTEMPLATE\tVMM\tAGE\tPORTS\tSTATE")
				}
				for _, s := range list {
					if quiet {
						fmt.Fprintln(w, s.ID)
					} else {
						printSandbox(w, s)
					}
				}
			})
		},
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also list those that are starting, wait in a pool, or ended lately")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only ids")
	return cmd
}

func printSandbox(w io.Writer, s host.SandboxInfo) {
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
	fmt.Fprintf(w, "%s\t%s\t%s\t%v\t%s\t%s\n", s.ID, template, s.VMM, time.Since(s.Started).Round(time.Second), strings.Join(ports, ","), state)
}
