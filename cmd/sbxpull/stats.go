package main

import (
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func init() {
	root.AddCommand(&cobra.Command{
		Use:               "stats [ID...]",
		Short:             "Show the CPU, memory, disk and network that sandboxes use, as the host sees them",
		ValidArgsFunction: completeSandboxes,
		RunE:              showStats,
	})
}

func showStats(cmd *cobra.Command, named []string) error {
	ids := named
	if len(named) == 0 {
		list, err := listSandboxes(cmd)
		if err != nil {
			return err
		}
		for _, info := range list {
			if info.State == host.StateRunning {
				ids = append(ids, info.ID)
			}
		}
	}
	all := []host.Stats{}
	for _, id := range ids {
		var stats host.Stats
		sandbox, err := findSandbox(cmd, id)
		if err == nil {
			stats, err = sandbox.Stats(cmd.Context())
		}
		if err == nil {
			all = append(all, stats)
		} else if len(named) > 0 {
			return err
		} else { // it has just ended, or is too old to say
			cli.Logf(cmd)("%s: %v", id, err)
		}
	}
	return cli.Print(cmd, all, func(w io.Writer) {
		fmt.Fprintln(w, "ID\tCPU TIME\tMEMORY\tPRIVATE\tDISK\tRECEIVED\tSENT")
		size := units.FormatSize
		for _, s := range all {
			fmt.Fprintf(w, "%s\t%v\t%s\t%s\t%s\t%s\t%s\n", s.ID, s.CPU.Round(10*time.Millisecond),
				size(s.Memory), size(s.PrivateMemory), size(s.Disk), size(s.Received), size(s.Sent))
		}
	})
}
