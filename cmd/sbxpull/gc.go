package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/project"
)

func init() {
	var opts cache.GCOptions
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Free space in the template cache",
		Long: `Remove templates that no tag names any more and pulls abandoned for a day, and
then the least recently used until the cache fits its size. What is running, or
was wanted by the last sync, always stays. Project drives unused for a week go too.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, dirs, err := openCache()
			if err != nil {
				return err
			}
			opts.All = opts.All || cmd.Flags().Changed("max-size") && opts.MaxSize == 0
			result, err := c.GC(opts)
			if err == nil && !opts.DryRun {
				err = collectProjects(dirs, opts.All, &result)
			}
			if err != nil {
				return err
			}
			return cli.Print(cmd, result, func(w io.Writer) {
				removed, freed := "removed", "freed"
				if opts.DryRun {
					removed, freed = "would remove", "would free"
				}
				for _, info := range result.Removed {
					fmt.Fprintf(w, "%s\t%s\t%s\n", removed, info.Digest, cachedName(info))
				}
				fmt.Fprintf(w, "%s %s, leaving %s\n", freed, units.FormatSize(result.Freed), units.FormatSize(result.Size))
			})
		},
	}
	cmd.Flags().Var(cli.Size(&opts.MaxSize), "max-size", "trim to this size, in place of the configured cache_size")
	cmd.Flags().BoolVar(&opts.All, "all", false, "remove every template that is neither running nor wanted")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "only list what would be removed")
	root.AddCommand(cmd)
}

func collectProjects(dirs home.Dirs, all bool, result *cache.GCResult) error {
	keep := project.KeepUnused
	if all {
		keep = 0
	}
	freed, err := project.Collect(dirs.Projects(), keep)
	result.Freed += freed
	return err
}
