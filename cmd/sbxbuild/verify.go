package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

func newVerifyCommand() *cobra.Command {
	var opts builder.VerifyOptions
	var flags runFlags
	var keys []string
	cmd := &cobra.Command{
		Use:   "verify REF",
		Short: "Prove that a stored template restores and works",
		Long: `Pull a template from its store into an empty cache, restore several clones, run
its check in each, and confirm that they differ in the kernel's randomness,
hostname and machine-id. A generator that a program seeded before the snapshot
is not checked: it repeats in every clone, unless on_restore reseeds it.

` + refHelp,
		Args: cobra.ExactArgs(1),
		RunE: cli.OnFirst(parseRef, func(cmd *cobra.Command, ref registry.Ref, _ []string) (err error) {
			if opts.Keys, err = sign.LoadKeys(keys...); err != nil {
				return cli.Usagef("%w", err)
			}
			opts.Log, opts.Limits, opts.Clones = cmd.ErrOrStderr(), flags.limits, flags.clones
			return flags.run(cmd, printVerified, func(ctx context.Context) (*builder.Result, error) { return builder.Verify(ctx, ref, opts) })
		}),
	}
	flags.add(cmd)
	f := cmd.Flags()
	f.StringArrayVar(&keys, "key", nil, "fail unless a public key in `FILE` signed the template (repeatable)")
	f.StringArrayVar(&opts.Allow, "allow", nil, "let the clones reach `HOST[:PORT]` (repeatable)")
	f.BoolVar(&opts.AllowEmulated, "allow-emulated", false, "take an emulated template on a host that can run Firecracker")
	f.BoolVar(&opts.AllowOtherHost, "allow-other-host", false, "take a template made on another CPU model or host kernel")
	return cmd
}

func printVerified(w io.Writer, r *builder.Result) {
	fmt.Fprintf(w, "verified\t%s %s\n", r.Ref, r.Digest)
	for _, gate := range r.Gates {
		fmt.Fprintf(w, "%s\t%s\n", gate.Name, gate.Detail)
	}
}
