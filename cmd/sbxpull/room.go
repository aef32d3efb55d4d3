package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() {
	root.AddCommand(&cobra.Command{Use: "room", Short: "Show this host's limits, what its sandboxes take, and what is free", Args: cobra.NoArgs, RunE: cli.With(openSandboxes, showRoom)})
}

func showRoom(cmd *cobra.Command, h *host.Host, _ []string) error {
	room, err := h.Room()
	if err != nil {
		return err
	}
	return cli.Print(cmd, room, func(w io.Writer) {
		fmt.Fprintln(w, "RESOURCE\tLIMIT\tUSED\tWAITING\tFREE")
		room.Each(func(name string, r sandbox.Resource) {
			show := func(n int64) string {
				if n == sandbox.Unlimited {
					return "-"
				} else if name == "memory" || name == "disk" {
					return units.FormatSize(n)
				}
				return fmt.Sprint(n)
			}
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", name, show(r.Limit), show(r.Used), show(r.Waiting), show(r.Free))
		})
	})
}
