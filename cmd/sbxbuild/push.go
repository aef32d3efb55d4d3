package main

import "github.com/spf13/cobra"

func init() { root.AddCommand(newPushCommand()) }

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
