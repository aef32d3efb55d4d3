package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func init() {
	var opts host.ExportOptions
	cmd := &cobra.Command{
		Use:   "export REF DIR",
		Short: "Write a template as plain files, for other programs",
		Long: `Write a template as plain files: memory, vmstate, rootfs.ext4, scratch.ext4
and config.json. It need not be one that this host can restore.`,
		Args: cobra.ExactArgs(2),
		RunE: cli.With(openHost, func(cmd *cobra.Command, h *host.Host, args []string) error {
			t, err := h.Export(cmd.Context(), args[0], args[1], opts)
			if err != nil {
				return err
			}
			bundle := snapshotfmt.BundleIn(args[1], nil)
			result := struct {
				*host.Template
				Files []string `json:"files"`
			}{t, []string{bundle.Memory, bundle.VMState, bundle.Rootfs, bundle.Scratch}}
			return cli.Print(cmd, result, func(w io.Writer) { fmt.Fprintln(w, strings.Join(result.Files, "\n")) })
		}),
	}
	addKeyFlag(cmd)
	cmd.Flags().BoolVar(&opts.Force, "force", false, "replace files in DIR that are not an unchanged export")
	root.AddCommand(cmd)
}
