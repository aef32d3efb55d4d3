package main

import (
	"cmp"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

// recipeFlags are what build and lint share.
type recipeFlags struct {
	from, target        string
	buildArgs, contexts []string
}

func (r *recipeFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.StringVar(&r.from, "from", "", "use `IMAGE` in place of the recipe's, or of its Dockerfile's base; for a recipe with base, a template")
	f.StringVar(&r.target, "target", "", "build the Dockerfile up to `STAGE`")
	f.StringArrayVar(&r.buildArgs, "build-arg", nil, "set a Dockerfile's ARG as `NAME=VALUE`, or NAME to take it from the environment (repeatable)")
	f.StringArrayVar(&r.contexts, "build-context", nil, "let a stage's or an image's name stand for `NAME=DIR` or NAME=docker-image://IMAGE (repeatable)")
}

// apply reads the recipe that args names, or else the one in the working directory.
func (r *recipeFlags) apply(args []string, opts *builder.Options) (err error) {
	opts.From, opts.Target, opts.BuildArgs = r.from, r.target, map[string]string{}
	for _, arg := range r.buildArgs {
		name, value, set := strings.Cut(arg, "=")
		if name == "" {
			return cli.Usagef("--build-arg %q has no name: write NAME=VALUE", arg)
		}
		if !set {
			value, set = os.LookupEnv(name)
		}
		if set {
			opts.BuildArgs[name] = value
		}
	}
	opts.Contexts = map[string]string{}
	for _, context := range r.contexts {
		name, value, _ := strings.Cut(context, "=")
		if name == "" || value == "" {
			return cli.Usagef("--build-context %q is incomplete: write NAME=DIR or NAME=docker-image://IMAGE", context)
		}
		opts.Contexts[name] = value
	}
	opts.Recipe, err = recipe.Load(cmp.Or(append(args, ".")...))
	return err
}
