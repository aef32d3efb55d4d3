package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func init() {
	root.AddCommand(withSnapshotFlags((*host.Sandbox).Snapshot, &cobra.Command{
		Use:     "snapshot ID [-t NAME:TAG] [--push REF]",
		Aliases: []string{"commit"},
		Short:   "Store a running sandbox as a template",
		Long: `Store a sandbox as a template, with only the pages that its own template lacks, and
print its reference. The sandbox goes on. Its variables are part of the snapshot.`,
	}), withSnapshotFlags((*host.Sandbox).Pause, &cobra.Command{
		Use:   "pause ID [--push REF]",
		Short: "Save a sandbox, and end its processes on the host",
		Long: `Save a sandbox on this host until it is resumed or stopped. With --push it is also
stored for another host to resume. If anything fails, the sandbox runs on.`,
	}))
}

func withSnapshotFlags(save func(*host.Sandbox, context.Context, host.SnapshotOptions) (host.Snapshot, error), cmd *cobra.Command) *cobra.Command {
	var opts host.SnapshotOptions
	cmd.Args, cmd.ValidArgsFunction = cobra.ExactArgs(1), completeSandboxes
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, name := range []string{"tag", "push", "sign-key"} { // as from a variable that is not set
			if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
				return cli.Usagef("--%s is empty", name)
			}
		}
		sandbox, err := findSandbox(cmd, args[0])
		if err != nil {
			return err
		}
		saved, err := save(sandbox, cmd.Context(), opts)
		if err != nil {
			return err
		}
		return cli.Print(cmd, saved, func(w io.Writer) {
			if saved.Ref != "" {
				cli.Logf(cmd)("stored %s, for %s of changed memory and the disk; the guest stood still for %v",
					units.FormatSize(saved.Stored), units.FormatSize(saved.Changed), saved.Stopped.Round(time.Millisecond))
			}
			fmt.Fprintln(w, cmp.Or(saved.Ref, saved.ID))
		})
	}
	f := cmd.Flags()
	f.StringVarP(&opts.Tag, "tag", "t", "", "store it on this host as `NAME:TAG`")
	f.StringVar(&opts.Push, "push", "", "store it as `REF`")
	f.StringVar(&opts.SignKey, "sign-key", "", "sign it with the private key in `FILE`")
	f.BoolVar(&opts.IncludeSecrets, "include-secrets", false, "store it even if the guest has kept a copy of a secret")
	f.BoolVar(&opts.IncludeProject, "include-project", false, "push it with its project's files")
	return cmd
}
