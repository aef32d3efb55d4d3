package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func init() {
	cmd := &cobra.Command{Use: "state", Short: "List or remove the volumes that --state makes", Args: cobra.NoArgs, RunE: cli.With(openSandboxes, listVolumes)}
	cmd.AddCommand(&cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the state volumes",
		Args:    cobra.NoArgs,
		RunE:    cli.With(openSandboxes, listVolumes),
	}, &cobra.Command{
		Use:               "rm NAME...",
		Aliases:           []string{"remove"},
		Short:             "Delete state volumes and all that they hold",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: completeVolumes,
		RunE:              cli.With(openSandboxes, removeVolumes),
	})
	root.AddCommand(cmd)
}

func listVolumes(cmd *cobra.Command, h *host.Host, _ []string) error {
	volumes, err := h.Volumes()
	if err != nil {
		return err
	}
	return cli.Print(cmd, volumes, func(w io.Writer) {
		fmt.Fprintln(w, "NAME\tSIZE\tON DISK\tLAST WRITTEN\tSTATE")
		for _, v := range volumes {
			state := "free"
			if v.InUse {
				state = "in use"
			}
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", v.Name, units.FormatSize(v.Size), units.FormatSize(v.Occupied), v.Modified.Format(time.DateTime), state)
		}
	})
}

func removeVolumes(cmd *cobra.Command, h *host.Host, names []string) error {
	removed := []string{}
	var failures error
	for _, name := range names {
		if err := h.RemoveVolume(name); err != nil {
			failures = errors.Join(failures, err)
		} else {
			removed = append(removed, name)
		}
	}
	return errors.Join(failures, cli.Print(cmd, removed, func(w io.Writer) {
		for _, name := range removed {
			fmt.Fprintln(w, name)
		}
	}))
}

func completeVolumes(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	if h, err := openSandboxes(cmd); err == nil {
		volumes, _ := h.Volumes() // a shell has nowhere to show an error
		for _, v := range volumes {
			names = append(names, v.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
