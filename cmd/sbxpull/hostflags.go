package main

import (
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/progress"
)

// addHostFlags gives a command the flags that say which templates to accept.
func addHostFlags(cmd *cobra.Command) {
	addKeyFlag(cmd)
	cmd.Flags().Bool("allow-emulated", false, "take an emulated template on a host that can run Firecracker")
	cmd.Flags().Bool("allow-other-host", false, "take a template made on another CPU model or host kernel")
}

func addKeyFlag(cmd *cobra.Command) {
	cmd.Flags().StringArray("key", nil, "refuse templates that no public key in `FILE` signed (repeatable)")
}

// hostOptions reads whichever of those flags the command has.
func hostOptions(cmd *cobra.Command) host.Options {
	var opts host.Options
	opts.Keys, _ = cmd.Flags().GetStringArray("key")
	// GetStringArray drops a lone empty value, as from an unset shell variable,
	// which must not switch verification off.
	if len(opts.Keys) == 0 && cmd.Flags().Changed("key") {
		opts.Keys = []string{""}
	}
	opts.AllowEmulated, _ = cmd.Flags().GetBool("allow-emulated")
	opts.AllowOtherHost, _ = cmd.Flags().GetBool("allow-other-host")

	var bar atomic.Pointer[progress.Bar]
	opts.Progress = func(what string) host.Progress {
		b := progress.New(cmd.ErrOrStderr(), "pulling "+what)
		bar.Store(b)
		return b
	}
	opts.Logf = func(format string, args ...any) {
		if b := bar.Load(); b != nil {
			b.Logf(format, args...)
		} else {
			cli.Logf(cmd)(format, args...)
		}
	}
	return opts
}

func openHost(cmd *cobra.Command) (*host.Host, error) { return host.Open(hostOptions(cmd)) }

// openSandboxes is for commands that need no template. A mistake in the
// configuration must not keep anyone from a sandbox that runs.
func openSandboxes(cmd *cobra.Command) (*host.Host, error) {
	opts := hostOptions(cmd)
	opts.DeferConfig = true
	return host.Open(opts)
}
