package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
)

func newSignCommand() *cobra.Command {
	var keyPath string
	cmd := &cobra.Command{
		Use:   "sign --key FILE REF",
		Short: "Sign a template that is in a store",
		Long: `Sign what REF names, and each of its variants, under REF's template name.

Give a digest if others can write to the store: a tag is signed as it is found.`,
		Example: "  sbxbuild sign --key fleet.key s3://bucket/templates/chromium@sha256:...",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if keyPath == "" {
				return cli.Usagef("--key is required: make one with sbxbuild keygen")
			}
			store, err := openStore(cmd, args[0])
			if err != nil {
				return err
			}
			key, err := loadSigningKey(cmd, keyPath)
			if err != nil {
				return err
			}
			d, err := registry.Sign(cmd.Context(), store, store.Ref().TagOrDigest(), key)
			if err != nil {
				return err
			}
			signed := store.Ref().WithDigest(d)
			return cli.Print(cmd, map[string]any{"ref": signed, "digest": d, "name": signed.Name()}, func(w io.Writer) {
				fmt.Fprintf(w, "signed %s as %s\n", signed, signed.Name())
			})
		},
	}
	cmd.Flags().StringVar(&keyPath, "key", "", "private key's file, or env://VARIABLE")
	return cmd
}
