package main

import (
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() {
	var update host.Update
	var ttl time.Duration
	var ports, inject []string
	var noInject bool
	cmd := &cobra.Command{
		Use:               "update ID",
		Short:             "Change a running sandbox's time-to-live, allowlist, ports or injections",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("ttl") {
				update.TTL = &ttl
			}
			update.OnTTL = sandbox.OnTTL(strings.ToLower(string(update.OnTTL)))
			for _, text := range ports {
				port, err := host.ParsePort(text)
				if err != nil {
					return err
				}
				update.Ports = append(update.Ports, port)
			}
			var err error
			if update.Inject, err = parseInjections(inject); err != nil {
				return err
			} else if noInject {
				update.Inject = []host.Injection{}
			}
			s, err := findSandbox(cmd, args[0])
			if err == nil {
				err = s.Update(cmd.Context(), update)
			}
			if err != nil {
				return err
			}
			info := s.Info()
			reportPorts(cmd, info.Ports[len(info.Ports)-len(ports):])
			return cli.Print(cmd, info, func(io.Writer) {})
		},
	}
	f := cmd.Flags()
	f.Var(cli.Duration(&ttl), "ttl", "end the sandbox this long from now, or with 0, never")
	f.StringVar((*string)(&update.OnTTL), "on-ttl", "", "what to do then: `stop` or pause")
	f.StringArrayVar(&update.Allow, "allow", nil, "add `ENTRY` to the allowlist (repeatable)")
	f.StringArrayVar(&update.Revoke, "revoke", nil, "take `ENTRY` off it, and reset the connections that it allowed (repeatable)")
	f.StringArrayVarP(&ports, "publish", "p", nil, "forward `[HOST:]PORT:PORT` (repeatable)")
	f.StringArrayVar(&update.Close, "close", nil, "stop forwarding the host's `PORT`, or else the guest's (repeatable)")
	f.StringArrayVar(&inject, "inject", nil, "replace all injections with "+injectSyntax)
	f.BoolVar(&noInject, "no-inject", false, "end all injections")
	cmd.MarkFlagsMutuallyExclusive("inject", "no-inject")
	cmd.MarkFlagsOneRequired("ttl", "on-ttl", "allow", "revoke", "publish", "close", "inject", "no-inject")
	root.AddCommand(cmd)
}
