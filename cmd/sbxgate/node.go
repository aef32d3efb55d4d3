package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/gate"
)

func init() { root.AddCommand(newNodeCommand()) }

func newNodeCommand() *cobra.Command {
	var config gate.NodeConfig
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Run this machine's part of a fleet",
		Long: `Keep the templates that select this machine, and run sandboxes for the fleet's gateways,
which alone it answers. On SIGTERM or a cordon it takes no more, and moves its sandboxes
to --store, from where the next call resumes each on another node.`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	where := addClusterFlags(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		switch {
		case !where.given():
			return cli.Usagef("a node needs its cluster: give --kubeconfig FILE or --in-cluster")
		case config.DrainTimeout <= 0:
			return cli.Usagef("--drain-timeout is a time above zero, such as 10m")
		}
		if err := prepare(cmd, &config.Config, &config.Options); err != nil {
			return err
		}
		if config.Cluster, err = where.open(config.Log); err != nil {
			return err
		}
		config.Listening = func(url string) { config.Log.Info(config.Name + " is listening on " + url) }
		return gate.RunNode(cmd.Context(), config)
	}
	flags.StringVar(&config.Name, "name", "", "this machine's `NAME` in Kubernetes")
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:7443", "serve gateways on `HOST:PORT`")
	flags.StringVar(&config.Advertise, "advertise", "", "gateways reach it at `HOST:PORT` (default: that of --listen)")
	flags.StringVar(&config.Secrets, "secrets", "", "the `DIR` of the fleet's certificates and keys")
	flags.DurationVar(&config.DrainTimeout, "drain-timeout", 10*time.Minute, "how long it may take to stop")
	addMachineFlags(flags, &config.Config, &config.Options)
	addReportFlags(flags, &config.Config)
	_, _ = cmd.MarkFlagRequired("name"), cmd.MarkFlagRequired("secrets") // they exist
	return cmd
}

// supervisor is the sbxpull beside this program, if there is one, which starts sooner
// and holds less than one that links Kubernetes.
func supervisor() string {
	self, _ := os.Executable() // without it, none is found
	path, _ := exec.LookPath(filepath.Join(filepath.Dir(self), "sbxpull"))
	if !filepath.IsAbs(path) {
		return ""
	}
	return path
}
