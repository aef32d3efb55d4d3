package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/progress"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
)

func newCopyCommand() *cobra.Command {
	var merge bool
	var keyPath string
	cmd := &cobra.Command{
		Use:   "copy SOURCE DEST",
		Short: "Copy a template between stores",
		Long: `Copy a template between any two stores, with its digest, variants and signatures.
Only what DEST lacks is sent, and its tag is written last.

` + refHelp,
		Example: "  sbxbuild copy s3://staging/chromium:nightly registry.example.com/sbx/chromium:stable",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return copyTemplate(cmd, args[0], args[1], keyPath, !merge)
		},
	}
	cmd.Flags().BoolVar(&merge, "merge", false, "keep the variants for other hosts that DEST holds")
	cmd.Flags().StringVar(&keyPath, "sign-key", "", "private key to sign the copy with")
	return cmd
}

func newPushCommand() *cobra.Command {
	var replace bool
	var keyPath string
	cmd := &cobra.Command{
		Use:   "push NAME:TAG REF",
		Short: "Publish a local template",
		Long: `Publish a local template. Only what the store lacks is sent, and the tag is
written last. The template joins any variants for other hosts that the tag holds.

` + refHelp,
		Example: "  sbxbuild push chromium:dev s3://bucket/templates/chromium:nightly --sign-key fleet.key",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return copyTemplate(cmd, args[0], args[1], keyPath, replace)
		},
	}
	cmd.Flags().BoolVar(&replace, "replace", false, "drop the variants for other hosts that the tag holds")
	cmd.Flags().StringVar(&keyPath, "sign-key", "", "private key to sign with")
	return cmd
}

// copyTemplate is both copy and push.
func copyTemplate(cmd *cobra.Command, source, dest, keyPath string, replace bool) error {
	bar := progress.New(cmd.ErrOrStderr(), "sending")
	cmd.SetErr(bar) // so that a notice of a retry does not break it
	src, err := openStore(cmd, source)
	if err != nil {
		return err
	}
	dst, err := openStore(cmd, dest)
	if err != nil {
		return err
	}
	key, err := loadSigningKey(cmd, keyPath)
	if err != nil {
		return err
	}
	opts := registry.PublishOptions{Signer: key, Replace: replace, Progress: bar.Update}
	result, err := registry.Copy(cmd.Context(), dst, dst.Ref().Tag, src, src.Ref().TagOrDigest(), opts)
	bar.Finish()
	if err != nil {
		return err
	}
	return cli.Print(cmd, result, func(w io.Writer) {
		fmt.Fprintf(w, "ref\t%s\ndigest\t%s\nbuild\t%s\n", result.Ref, result.Digest, result.BuildTag)
		if result.TagDigest != "" && result.TagDigest != result.Digest {
			fmt.Fprintf(w, "index\t%s\n", result.TagDigest)
		}
		fmt.Fprintf(w, "sent\t%s of %s", units.FormatSize(result.Uploaded), units.FormatSize(result.Size))
		if result.Linked > 0 {
			fmt.Fprintf(w, ", and %s within the store", units.FormatSize(result.Linked))
		}
		fmt.Fprintln(w)
	})
}
