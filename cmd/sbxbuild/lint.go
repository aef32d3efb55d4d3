package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func newLintCommand() *cobra.Command {
	var flags recipeFlags
	var schema bool
	cmd := &cobra.Command{
		Use:   "lint [DIR|FILE]",
		Short: "Check a recipe and its Dockerfile, with no VM or network",
		Long: `Check a recipe and its Dockerfile, with no VM or network. With --json, print the
recipe as it was understood, with its defaults.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if schema {
				_, err := io.WriteString(cmd.OutOrStdout(), recipe.Schema())
				return err
			}
			opts := builder.Options{Log: cmd.ErrOrStderr()}
			if err := flags.apply(args, &opts); err != nil {
				return err
			}
			for _, warning := range opts.Recipe.Warnings {
				cli.Logf(cmd)("warning: %s", warning)
			}
			if err := builder.Lint(opts); err != nil {
				return err
			}
			return cli.Print(cmd, opts.Recipe, func(w io.Writer) { fmt.Fprintf(w, "%s: ok\n", opts.Recipe.Path) })
		},
	}
	flags.add(cmd)
	cmd.Flags().BoolVar(&schema, "schema", false, "print the JSON Schema of recipes, for editors")
	return cmd
}
