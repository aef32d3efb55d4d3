package main

import (
	"context"
	"errors"
	"math"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/gate/local"
	"github.com/sbxkit/sbxkit/internal/app/gate/mcp"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

func init() { root.AddCommand(newMCPCommand()) }

func newMCPCommand() *cobra.Command {
	const templateName = "mcp"
	var ref string
	var options host.Options
	var config service.Config
	user := &tenant.Tenant{ID: "mcp", Name: "mcp", Limits: tenant.DefaultLimits}
	cmd := &cobra.Command{
		Use:   "mcp --template REF",
		Short: "Serve one MCP client on standard input and output",
		Long: `Give an MCP client sandboxes of one template. They have no network but what --allow
gives, and end with this process, however that ends. Its snapshots are deleted when the
client goes.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			ctx := cmd.Context()
			options.Logf, options.Supervisor, user.Limits.Memory = cli.Logf(cmd), supervisor(), math.MaxInt64
			node := &local.Node{Log: logging.New(options.Logf)}
			if node.Dirs, err = home.Find(""); err != nil {
				return err
			}
			if node.Host, err = host.Open(options); err != nil {
				return err
			}
			config.Node, config.Log = node, node.Log
			config.Shared = func(name string) (string, bool) { return ref, name == templateName }
			sandboxes, err := service.Open(ctx, config)
			if err != nil {
				return err
			}
			// A wrong name is an error now, where the user sees it. A download waits for the first call.
			if _, err := node.Host.Resolve(ctx, ref, host.StartOptions{Lazy: true}); err != nil {
				return err
			}
			err = mcp.Serve(ctx, mcp.Config{
				Service: sandboxes, Template: templateName, Expose: forward, Explain: func(err error) error { return err },
			}, user, &sdk.StdioTransport{})
			return errors.Join(err, sandboxes.Purge(context.WithoutCancel(ctx), user.ID))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&ref, "template", "", "start sandboxes from `REF`")
	flags.StringArrayVar(&config.Allow, "allow", nil, "let sandboxes reach `HOST[:PORT]`, *.SUFFIX[:PORT] or a CIDR (repeatable)")
	flags.IntVar(&user.Limits.Sandboxes, "max-sandboxes", 16, "how many the client may have at once")
	flags.StringArrayVar(&options.Keys, "key", nil, "refuse a template that no public key in `FILE` signed (repeatable)")
	flags.BoolVar(&options.AllowEmulated, "allow-emulated", false, "take an emulated template on a host that can run Firecracker")
	_ = cmd.MarkFlagRequired("template") // it exists
	return cmd
}

// forward opens a free port of this machine's loopback, once for each of the guest's.
func forward(ctx context.Context, box service.Sandbox, port int) (mcp.Exposed, error) {
	for {
		for _, open := range box.Guest.Info().Ports {
			if open.Guest == port {
				return mcp.Exposed{URL: "http://" + open.Address}, nil
			}
		}
		if err := box.Guest.Update(ctx, host.Update{Ports: []host.Port{{Guest: port}}}); err != nil {
			return mcp.Exposed{}, err
		}
	}
}
