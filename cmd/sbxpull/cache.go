package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
)

func init() {
	cmd := &cobra.Command{Use: "cache", Short: "List or verify the cached templates", Args: cobra.NoArgs, RunE: listCache}
	cmd.AddCommand(&cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the cached templates, most recently used first",
		Args:    cobra.NoArgs,
		RunE:    listCache,
	}, &cobra.Command{
		Use:   "verify",
		Short: "Hash every cached template, and drop those that are damaged",
		Args:  cobra.NoArgs,
		RunE:  verifyCache,
	})
	root.AddCommand(cmd)
}

func openCache() (*cache.Cache, home.Dirs, error) {
	dirs, err := home.Find("")
	if err != nil {
		return nil, dirs, err
	}
	settings, err := config.Load(dirs)
	return cache.Open(dirs, settings), dirs, err
}

func cachedName(info cache.Info) string {
	return printable.Text(cmp.Or(strings.Join(info.Refs, " "), "("+info.Name+")"))
}

func listCache(cmd *cobra.Command, _ []string) error {
	dirs, err := home.Find("")
	if err != nil {
		return err
	}
	infos, err := cache.Open(dirs, config.Default()).List() // no setting bears on a listing
	if err != nil {
		return err
	}
	slices.Reverse(infos)
	return cli.Print(cmd, infos, func(w io.Writer) {
		fmt.Fprintln(w, "TEMPLATE\tDIGEST\tSIZE\tLAST USED\tSTATE")
		for _, info := range infos {
			state := "partial"
			if info.Whole {
				state = "whole"
			}
			if info.InUse {
				state += ", in use"
			}
			if info.Wanted {
				state += ", wanted"
			}
			fmt.Fprintf(w, "%s\t%.19s\t%s\t%s\t%s\n", cachedName(info), info.Digest, units.FormatSize(info.Size), info.LastUsed.Format(time.DateTime), state)
		}
	})
}

func verifyCache(cmd *cobra.Command, _ []string) error {
	c, _, err := openCache()
	if err != nil {
		return err
	}
	verdicts, err := c.Verify(cmd.Context())
	if err != nil {
		return err
	}
	err = cli.Print(cmd, verdicts, func(w io.Writer) {
		for _, v := range verdicts {
			fmt.Fprintf(w, "%s\t%.19s\t%s\n", cachedName(v.Info), v.Digest, cmp.Or(v.Damage, "ok"))
		}
	})
	if damaged := len(slices.DeleteFunc(slices.Clone(verdicts), func(v cache.Verdict) bool { return v.Damage == "" })); damaged > 0 {
		return fmt.Errorf("%d of %d cached templates were damaged, and were dropped: their next use pulls them again", damaged, len(verdicts))
	}
	return err
}
