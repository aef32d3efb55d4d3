package main

import (
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func init() {
	root.AddCommand(&cobra.Command{
		Use:   "cp SRC ID:DEST | ID:SRC DEST",
		Short: "Copy a file or a directory into or out of a sandbox",
		Long: "Copy a file or a directory into or out of a sandbox. As with cp, it goes inside DEST if\n" +
			"that is a directory, and otherwise takes DEST's name; SRC/. is a directory's contents.\n" +
			"A - in place of the host's path is a tar on stdin or stdout.",
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			fromID, from := splitCopyPath(args[0])
			toID, to := splitCopyPath(args[1])
			if (fromID == "") == (toID == "") || from == "" || to == "" {
				return cli.Usagef("one of the two paths must be ID:PATH, and the other on this host (write ./a:b for a name with a colon)")
			}
			sandbox, err := findSandbox(cmd, fromID+toID)
			ctx := cmd.Context()
			switch {
			case err != nil:
			case fromID != "" && to == "-":
				return toStdout(cmd, func(w io.Writer) error { return sandbox.CopyOut(ctx, from, w) })
			case fromID != "":
				err = sandbox.Download(ctx, from, to)
			case from == "-":
				err = sandbox.CopyIn(ctx, to+"/", cmd.InOrStdin())
			default:
				err = sandbox.Upload(ctx, from, to)
			}
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"from": args[0], "to": args[1]}, func(io.Writer) {})
		},
	})
}

func splitCopyPath(arg string) (id, path string) {
	if id, path, ok := strings.Cut(arg, ":"); ok && id != "" && !strings.ContainsAny(id, "/.") {
		return id, path
	}
	return "", arg
}
