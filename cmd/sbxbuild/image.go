package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
)

func newImageCommand() *cobra.Command {
	var opts builder.ImageOptions
	cmd := &cobra.Command{
		Use:   "image REF DEST",
		Short: "Write a template's files and settings as an ordinary OCI image",
		Long: `Write a template's files, with what its warm-up wrote, and its settings as an
ordinary OCI image, to run cold under gVisor, Kata or a container runtime. The
files are read from a clone, so this machine must be able to restore the template.

DEST is a registry reference, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE.
` + refHelp,
		Example: "  sbxbuild image terminal:latest oci:toolbox:latest",
		Args:    cobra.ExactArgs(2),
		RunE: cli.OnFirst(parseRef, func(cmd *cobra.Command, ref registry.Ref, args []string) error {
			opts.Log = cmd.ErrOrStderr()
			written, err := builder.WriteImage(cmd.Context(), ref, args[1], opts)
			if err != nil {
				return err
			}
			return cli.Print(cmd, written, func(w io.Writer) {
				fmt.Fprintf(w, "%s: %s, %s\n", written.Name, written.Digest, units.FormatSize(written.Size))
			})
		}),
	}
	cmd.Flags().BoolVar(&opts.AllowEmulated, "allow-emulated", false, "restore an emulated template although Firecracker can run here")
	cmd.Flags().BoolVar(&opts.AllowOtherHost, "allow-other-host", false, "restore a template made on another CPU model or host kernel")
	return cmd
}
