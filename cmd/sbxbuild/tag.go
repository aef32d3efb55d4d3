package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
)

func newTagCommand() *cobra.Command {
	var ifCurrent string
	cmd := &cobra.Command{
		Use:   "tag REF NEW",
		Short: "Promote a build, or roll a tag back",
		Long: `Point the tag NEW at what REF names, in the same repository.

With --if-current, the tag moves only if it names that digest. In S3 and in a
directory that is a true compare-and-swap.`,
		Example: `  sbxbuild tag s3://bucket/chromium:nightly stable
  sbxbuild tag s3://bucket/chromium@4f1c9a07be52 stable --if-current 90d2c1e7a3b8`,
		Args: cobra.ExactArgs(2),
		RunE: cli.OnFirst(openStore, func(cmd *cobra.Command, store registry.Store, args []string) error {
			tag, err := newTag(store.Ref(), args[1])
			if err != nil {
				return cli.Usagef("%w", err)
			}
			var opts registry.TagOptions
			if cmd.Flags().Changed("if-current") { // an empty variable in a script must not lift the condition
				if opts, err = tagCondition(cmd, store.Ref(), ifCurrent); err != nil {
					return err
				}
			}
			result, err := registry.Tag(cmd.Context(), store, store.Ref().TagOrDigest(), tag, opts)
			if err != nil {
				return err
			}
			return cli.Print(cmd, result, func(w io.Writer) {
				fmt.Fprintf(w, "ref\t%s\ndigest\t%s\n", result.Ref, result.Digest)
				if result.Previous != "" {
					fmt.Fprintf(w, "was\t%s\n", result.Previous)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&ifCurrent, "if-current", "", "the `digest` that NEW must name now, or none if it must not exist")
	return cmd
}

// newTag takes a bare tag, or a whole reference as docker tag does.
func newTag(ref registry.Ref, arg string) (string, error) {
	if !strings.ContainsAny(arg, ":/") {
		return arg, registry.CheckTag(arg)
	}
	other, err := registry.ParseRef(arg)
	switch {
	case err != nil:
		return "", err
	case other.Repository() != ref.Repository():
		return "", fmt.Errorf("%s is in another repository: use sbxbuild copy", arg)
	case other.Digest != "":
		return "", fmt.Errorf("%s has a digest: give a tag", arg)
	}
	return other.Tag, nil
}

func tagCondition(cmd *cobra.Command, repo registry.Ref, value string) (registry.TagOptions, error) {
	if strings.EqualFold(strings.TrimSpace(value), "none") {
		return registry.TagOptions{IfAbsent: true}, nil
	}
	ref, err := parseRef(cmd, repo.Repository()+"@"+value)
	if err == nil && ref.Repository() != repo.Repository() {
		err = cli.Usagef("it is no digest")
	}
	if err != nil {
		return registry.TagOptions{}, fmt.Errorf("--if-current takes a digest, as sbxbuild ls shows it, or none: %w", err)
	}
	return registry.TagOptions{IfCurrent: ref.Digest}, nil
}
