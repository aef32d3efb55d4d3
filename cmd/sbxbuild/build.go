package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// buildFlags holds the flags that are not yet options as they stand.
type buildFlags struct {
	base string
	recipeFlags
	runFlags
	secrets, baseKeys []string
	signKey           string
}

func newBuildCommand() *cobra.Command {
	opts := builder.Options{SSH: map[string][]string{}}
	var flags buildFlags
	cmd := &cobra.Command{
		Use:   "build [DIR|FILE]",
		Short: "Build a template from a recipe",
		Long: `Build a template from a recipe: boot its image, warm it up, take a snapshot, and
prove that the snapshot restores. No tag moves unless all of that works.

` + refHelp,
		Example: `  sbxbuild build templates/terminal -t terminal:dev
  sbxbuild build . --push s3://bucket/templates/chromium:nightly --sign-key ci.key --verify`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := flags.apply(cmd, args, &opts); err != nil {
				return err
			}
			return flags.run(cmd, printBuild, func(ctx context.Context) (*builder.Result, error) { return builder.Build(ctx, opts) })
		},
	}
	flags.recipeFlags.add(cmd)
	flags.runFlags.add(cmd)
	f := cmd.Flags()
	f.VarP(refValue{&opts.Tag}, "tag", "t", "the template's local `NAME:TAG` (default: --push's, else the recipe's name)")
	f.StringArrayVar(&flags.secrets, "secret", nil, "give RUN --mount=type=secret the secret `id=ID,src=FILE` or id=ID,env=NAME (repeatable)")
	f.Func("ssh", "lend RUN --mount=type=ssh an agent, as `ID` for $SSH_AUTH_SOCK, ID=SOCKET or ID=KEYFILE,... (repeatable)", func(s string) error {
		id, paths, _ := strings.Cut(s, "=")
		if paths = cmp.Or(paths, os.Getenv("SSH_AUTH_SOCK")); id == "" || paths == "" {
			return errors.New("write default=KEYFILE, or default with $SSH_AUTH_SOCK set")
		}
		opts.SSH[id] = strings.Split(paths, ",")
		return nil
	})
	f.StringArrayVar(&opts.Allow, "allow", nil, "let the build reach `HOST[:PORT]` too (repeatable)")
	f.BoolVar(&opts.NoCache, "no-cache", false, "run every Dockerfile step, and build even if nothing has changed")
	f.Func("cache-from", "take Dockerfile steps from the cache at `REF` (repeatable)", func(s string) error {
		ref, err := registry.ParseRef(s)
		opts.CacheFrom = append(opts.CacheFrom, ref)
		return err
	})
	f.Var(refValue{&opts.CacheTo}, "cache-to", "store the Dockerfile steps at `REF`")
	f.Var(cli.Duration(&opts.StepTimeout), "step-timeout", "the deadline of each Dockerfile step (default 1h)")
	f.BoolVar(&opts.ShellOnFailure, "shell-on-failure", false, "open a shell in the guest when a command fails")
	f.StringVar(&opts.VMM, "vmm", "auto", "the `VMM` to build for: auto, firecracker or qemu")
	f.StringVar(&opts.Kernel, "kernel", "", "the guest kernel's `SOURCE`: a vmlinux, vmlinuz, .deb or image (default: $SBX_KERNEL, else the distribution's)")
	f.StringArrayVar(&opts.For, "for", nil, "fail early unless the host in this `PROFILE`, from sbxpull doctor --profile, could restore the result (repeatable)")
	f.Var(refValue{&opts.Push}, "push", "publish the template at `REF`")
	f.BoolVar(&opts.Replace, "replace", false, "drop the variants for other hosts from under the pushed tag")
	f.StringVar(&flags.base, "base", "", "store only the pages that `REF` lacks (default: what the tag names now)")
	f.BoolVar(&opts.NoBase, "no-base", false, "inherit nothing from earlier builds")
	f.StringVar(&flags.signKey, "sign-key", "", "sign the template with the key in `FILE`, or env://VARIABLE")
	f.StringArrayVar(&flags.baseKeys, "base-key", nil, "let a signed build inherit from what the public key in `FILE` signed too (repeatable)")
	f.BoolVar(&opts.Verify, "verify", false, "pull the template back from the store and restore it before the tag moves")
	_ = cmd.RegisterFlagCompletionFunc("vmm", cobra.FixedCompletions([]string{"auto", "firecracker", "qemu"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (f *buildFlags) apply(cmd *cobra.Command, args []string, opts *builder.Options) (err error) {
	if err := f.recipeFlags.apply(args, opts); err != nil {
		return err
	}
	opts.Log, opts.Limits, opts.Clones = cmd.ErrOrStderr(), f.limits, f.clones
	if opts.Compare = len(f.reports) > 0 || os.Getenv(stepSummary) != ""; opts.Compare && opts.Clones == 0 {
		opts.Clones = 3 // one time says little in a report
	}
	if cmd.Flags().Changed("base") {
		if opts.Base, err = parseRef(cmd, f.base); err != nil {
			return err
		}
	}
	if opts.Signer, err = loadSigningKey(cmd, f.signKey); err != nil {
		return err
	}
	if opts.BaseKeys, err = sign.LoadKeys(f.baseKeys...); err != nil {
		return cli.Usagef("%w", err)
	}
	if opts.Secrets, err = fetchSecrets(cmd.Context(), f.secrets); err != nil {
		return cli.Usagef("%w", err)
	}
	return nil
}

func fetchSecrets(ctx context.Context, flags []string) (map[string][]byte, error) {
	values := map[string][]byte{}
	for _, flag := range flags {
		spec, err := secret.Parse(flag)
		if err == nil {
			spec, err = spec.Bind()
		}
		if err != nil {
			return nil, err
		}
		if _, twice := values[spec.ID]; twice {
			return nil, fmt.Errorf("secret %s is given twice", spec.ID)
		}
		if values[spec.ID], err = spec.Fetch(ctx); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func printBuild(w io.Writer, r *builder.Result) {
	verb := "built"
	if r.Unchanged {
		verb = "unchanged"
	}
	fmt.Fprintf(w, "%s\t%s\t%s\n", verb, r.Ref, r.Digest)
	if r.Push != nil {
		fmt.Fprintf(w, "pushed\t%s\t%s\n", r.Push.Ref, r.Push.Digest)
	}
}

// refValue is a flag that holds a reference.
type refValue struct{ ref *registry.Ref }

func (v refValue) Type() string   { return "reference" }
func (v refValue) String() string { return v.ref.String() }

func (v refValue) Set(s string) (err error) {
	*v.ref, err = registry.ParseRef(s)
	return err
}
