package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/daemon"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

func init() {
	var file string
	config := daemon.Config{Interval: daemon.DefaultInterval}
	cmd := &cobra.Command{
		Use:   "serve -f wanted.yaml",
		Short: "Keep warm pools of templates, and serve them on a Unix socket",
		Long: `Follow the tags in the list, keep as many restored sandboxes of each waiting as
its "pool" says, and serve an HTTP API on a socket that only this user can open.
run and start take their sandboxes from it. Claimed sandboxes outlive the daemon.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if config.Interval < time.Second {
				return cli.Usagef("--interval %v is too short: the least is 1s", config.Interval)
			}
			dirs, err := home.Find("")
			if err != nil {
				return err
			}
			options := hostOptions(cmd)
			options.Progress = nil // pulls overlap, and nobody watches
			if config.Host, err = host.Open(options); err != nil {
				return err
			}
			config.Socket, config.Log = dirs.DaemonSocket(), logging.New(options.Logf)
			config.Wanted = func() (*host.Wanted, error) {
				wanted, err := host.ReadWanted(file)
				if err != nil {
					return nil, &cli.ExitError{Code: cli.ExitInvalid, Err: err}
				}
				return wanted, nil
			}
			return daemon.Run(cmd.Context(), config)
		},
	}
	addHostFlags(cmd)
	cmd.Flags().StringVarP(&file, "file", "f", "wanted.yaml", "the list of templates, read again at every interval")
	cmd.Flags().Var(cli.Duration(&config.Interval), "interval", "how often to resolve tags again")
	cmd.Flags().BoolVar(&config.Lazy, "lazy", false, "fill a pool as soon as its template's hot set has arrived")
	cmd.Flags().StringVar(&config.StatusAddress, "status-address", "", "also serve /healthz, /readyz and /metrics on `HOST:PORT`")
	root.AddCommand(cmd)
}
