package main

import (
	"fmt"
	"io"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

func newRootfsCommand() *cobra.Command {
	var output, arch string
	free := units.GiB
	cmd := &cobra.Command{
		Use:   "rootfs IMAGE -o FILE",
		Short: "Convert a container image to an ext4 disk",
		Long: `Convert a container image to an ext4 disk, for any VMM. It needs no root, and
the same image always gives the same bytes.

IMAGE is a registry reference, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE.`,
		Example: "  sbxbuild rootfs debian:bookworm-slim -o rootfs.ext4 --free 4GiB",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			opts := image.Options{Arch: arch}
			if dirs, err := home.Find(""); err == nil { // with no home, nothing is cached or configured
				settings, err := config.Load(dirs)
				if err != nil {
					return err
				}
				opts.CacheDir, opts.Registry = filepath.Join(dirs.Builds(), "images"), settings.Images(dirs, nil)
			}
			opts.Registry.Logf = cli.Logf(cmd)
			img, err := image.Open(cmd.Context(), args[0], opts)
			if err != nil {
				return err
			}
			warn := func(message string) { cli.Logf(cmd)("warning: %s", message) }
			written, err := rootfs.Write(cmd.Context(), output, rootfs.Layers(img.Layers), rootfs.Options{Free: free, Warn: warn})
			if err != nil {
				return fmt.Errorf("converting %s: %w", args[0], err)
			}
			result := map[string]any{"path": output, "size": written.Size, "free": free, "image": img.Digest}
			return cli.Print(cmd, result, func(w io.Writer) {
				fmt.Fprintf(w, "%s: %s, of which %s is free\n", output, units.FormatSize(written.Size), units.FormatSize(free))
			})
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "file to write")
	cmd.Flags().Var(cli.Size(&free), "free", "least free space; 0 gives the smallest disk, to mount read-only")
	cmd.Flags().StringVar(&arch, "arch", "", "CPU architecture of the image, amd64 or arm64 (default: this machine's)")
	_ = cmd.MarkFlagRequired("output")
	return cmd
}
