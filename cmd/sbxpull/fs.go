package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() {
	group := &cobra.Command{
		Use:   "fs",
		Short: "Work on a sandbox's files, with no shell in its image",
		Long:  "Work on a sandbox's files, with no shell in its image. A relative path starts at the\nsandbox's working directory, and ~ (quoted) is the user's home.",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	group.AddCommand(newFsLs(), newFsStat(), newFsMkdir(), newFsMv(), newFsRm(), newFsCat(), newFsWrite(), newFsWatch())
	root.AddCommand(group)
}

// fsCall is one run of a subcommand of fs.
type fsCall struct {
	*cobra.Command
	sandbox *host.Sandbox
	paths   []string
	as      sandbox.Access
}

func newFsCommand(use, short string, args cobra.PositionalArgs, run func(fsCall) error) *cobra.Command {
	var as sandbox.Access
	cmd := &cobra.Command{
		Use: use, Short: short, Args: args, ValidArgsFunction: completeSandboxes,
		RunE: cli.OnFirst(findSandbox, func(cmd *cobra.Command, s *host.Sandbox, args []string) error {
			return run(fsCall{cmd, s, args[1:], as})
		}),
	}
	cmd.Flags().StringVarP(&as.User, "user", "u", "", "act for `USER[:GROUP]`, who owns what is made")
	cmd.Flags().BoolVar(&as.Restricted, "restricted", false, "allow only what the user may do, not what root may")
	return cmd
}

// quietly prints a result only under --json.
func (c fsCall) quietly(result any, err error) error {
	if err != nil {
		return err
	}
	return cli.Print(c.Command, result, func(io.Writer) {})
}

func printFile(w io.Writer, f sandbox.FileInfo) {
	fmt.Fprintf(w, "%s\t%04o\t%s:%s\t%d\t%s\t%s", f.Type, f.Mode, cell(f.Owner), cell(f.Group), f.Size, f.ModTime.Format(time.DateTime), cell(f.Path))
	if f.Link != "" {
		fmt.Fprint(w, " -> ", cell(f.Link))
	}
	fmt.Fprintln(w)
}

func newFsLs() *cobra.Command {
	var depth int
	cmd := newFsCommand("ls ID [DIR]", "List a directory", cobra.RangeArgs(1, 2), func(c fsCall) error {
		all, err := c.sandbox.List(c.Context(), append(c.paths, ".")[0], depth, c.as)
		if err != nil {
			return err
		}
		return cli.Print(c.Command, all, func(w io.Writer) {
			for _, f := range all {
				printFile(w, f)
			}
		})
	})
	cmd.Flags().IntVar(&depth, "depth", 1, "list `N` levels")
	return cmd
}

func newFsStat() *cobra.Command {
	return newFsCommand("stat ID PATH", "Describe a file", cobra.ExactArgs(2), func(c fsCall) error {
		f, err := c.sandbox.Stat(c.Context(), c.paths[0], c.as)
		if err != nil {
			return err
		}
		return cli.Print(c.Command, f, func(w io.Writer) {
			printFile(w, f)
			for _, name := range slices.Sorted(maps.Keys(f.Xattrs)) {
				fmt.Fprintf(w, "%s=%s\n", cell(name), cell(f.Xattrs[name]))
			}
		})
	})
}

func modeFlag(cmd *cobra.Command, mode *fs.FileMode) {
	cmd.Flags().FuncP("mode", "m", "set the permissions to `OCTAL`", func(text string) error {
		bits, err := strconv.ParseUint(text, 8, 9)
		if *mode = fs.FileMode(bits); err != nil || bits == 0 {
			return errors.New("write 1 to 777, like 644")
		}
		return nil
	})
}

func newFsMkdir() *cobra.Command {
	var mode fs.FileMode
	cmd := newFsCommand("mkdir ID DIR", "Make a directory and its parents", cobra.ExactArgs(2), func(c fsCall) error {
		return c.quietly(c.sandbox.Mkdir(c.Context(), c.paths[0], mode, c.as))
	})
	modeFlag(cmd, &mode)
	return cmd
}

func newFsMv() *cobra.Command {
	return newFsCommand("mv ID FROM TO", "Rename a file or directory", cobra.ExactArgs(3), func(c fsCall) error {
		return c.quietly(c.sandbox.Move(c.Context(), c.paths[0], c.paths[1], c.as))
	})
}

func newFsRm() *cobra.Command {
	var recursive bool
	cmd := newFsCommand("rm ID PATH", "Remove a file or directory", cobra.ExactArgs(2), func(c fsCall) error {
		return c.quietly(map[string]string{"removed": c.paths[0]}, c.sandbox.Remove(c.Context(), c.paths[0], recursive, c.as))
	})
	cmd.Flags().BoolVarP(&recursive, "recursive", "r", false, "remove whatever is there, if anything is")
	return cmd
}

func newFsCat() *cobra.Command {
	var opts sandbox.ReadOptions
	cmd := newFsCommand("cat ID FILE", "Write a file to stdout", cobra.ExactArgs(2), func(c fsCall) error {
		if opts.Access = c.as; cli.JSON(c.Command) {
			return cli.Usagef("--json cannot be used here, since stdout carries the file")
		}
		return c.sandbox.ReadTo(c.Context(), c.paths[0], c.OutOrStdout(), opts)
	})
	cmd.Flags().Int64Var(&opts.Offset, "offset", 0, "skip `N` bytes")
	cmd.Flags().Int64Var(&opts.Length, "length", 0, "stop after `N` bytes")
	return cmd
}

func newFsWrite() *cobra.Command {
	var opts sandbox.WriteOptions
	cmd := newFsCommand("write ID FILE", "Write stdin into a file, in place", cobra.ExactArgs(2), func(c fsCall) error {
		opts.Access = c.as
		return c.quietly(c.sandbox.WriteFrom(c.Context(), c.paths[0], c.InOrStdin(), opts))
	})
	modeFlag(cmd, &opts.Perm)
	cmd.Flags().BoolVarP(&opts.Append, "append", "a", false, "write after the file's content")
	cmd.Flags().BoolVar(&opts.Chown, "chown", false, "give the file to the user even if it exists")
	cmd.Flags().StringToStringVar(&opts.Xattrs, "xattr", nil, "set the attribute `user.NAME=VALUE` (repeatable)")
	return cmd
}

func newFsWatch() *cobra.Command {
	var opts sandbox.WatchOptions
	cmd := newFsCommand("watch ID DIR", "Print each change in a directory, until Ctrl-C or its removal", cobra.ExactArgs(2), func(c fsCall) error {
		opts.Access, opts.WithInfo = c.as, cli.JSON(c.Command)
		watcher, err := c.sandbox.Watch(c.Context(), c.paths[0], opts)
		if err != nil {
			return err
		}
		defer watcher.Close()
		cli.Logf(c.Command)("watching %s", c.paths[0])
		for err == nil {
			var event sandbox.FileEvent
			switch event, err = watcher.Next(); {
			case errors.Is(err, io.EOF):
				return nil
			case err != nil:
			case cli.JSON(c.Command):
				err = json.NewEncoder(c.OutOrStdout()).Encode(event)
			default:
				_, err = fmt.Fprintln(c.OutOrStdout(), event.Op, cell(event.Path))
			}
		}
		return err
	})
	cmd.Flags().BoolVarP(&opts.Recursive, "recursive", "r", false, "watch the directories below too")
	return cmd
}
