package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/templates"
)

func newInitCommand() *cobra.Command {
	var example string
	cmd := &cobra.Command{
		Use:   "init [DIR]",
		Short: "Start a new template",
		Long: `Write a recipe to fill in into DIR (default: here), and a Dockerfile unless DIR
has one. With --example, write a whole template. No file is ever overwritten.`,
		Example: "  sbxbuild init\n  sbxbuild init --example chromium browser",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			dir := append(args, ".")[0]
			written, err := templates.Init(dir, example)
			if errors.Is(err, templates.ErrNoExample) || errors.Is(err, fs.ErrExist) {
				return cli.Usagef("%w", err)
			} else if err != nil {
				return err
			}
			defer cli.Logf(cmd)("next: sbxbuild build %s", dir)
			if advice := startAdvice(dir); advice != "" {
				defer cli.Logf(cmd)("note: %s", advice)
			}
			return cli.Print(cmd, map[string]any{"files": written}, func(w io.Writer) {
				fmt.Fprintln(w, strings.Join(written, "\n"))
			})
		},
		ValidArgsFunction: cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs),
	}
	cmd.Flags().StringVar(&example, "example", "", "the example to copy: "+strings.Join(templates.Examples(), " or "))
	_ = cmd.RegisterFlagCompletionFunc("example", cobra.FixedCompletions(templates.Examples(), cobra.ShellCompDirectiveNoFileComp))
	return cmd
}
