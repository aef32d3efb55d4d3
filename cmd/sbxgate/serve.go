package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/gate"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
)

func init() { root.AddCommand(newServeCommand()) }

func newServeCommand() *cobra.Command {
	var file string
	var config gate.Config
	var options host.Options
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve E2B's API",
		Long: `Serve sandboxes of the local templates, and of those in the list, to callers that
have a key. It prints the variables that lead an SDK here. Sandboxes outlive the
gateway, and have no network but what --allow gives.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.VMM = strings.ToLower(config.VMM); !slices.Contains([]string{"auto", "firecracker", "qemu"}, config.VMM) {
				return cli.Usagef("unknown VMM %q: use auto, firecracker or qemu", config.VMM)
			}
			if config.Dirs, err = home.Find(""); err != nil {
				return err
			}
			options.Logf = cli.Logf(cmd)
			if config.Host, err = host.Open(options); err != nil {
				return err
			}
			if config.Log = logging.New(options.Logf); file != "" {
				config.Wanted = func() (*host.Wanted, error) {
					wanted, err := host.ReadWanted(file)
					if err != nil {
						return nil, &cli.ExitError{Code: cli.ExitInvalid, Err: err}
					}
					return wanted, nil
				}
			}
			config.Listening = func(url string) { announce(cmd, config, url) }
			return gate.Run(cmd.Context(), config)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:3000", "serve on `HOST:PORT`")
	flags.StringVarP(&file, "file", "f", "", "a wanted.yaml: templates to share, and their pools")
	flags.StringArrayVar(&config.Allow, "allow", nil, "the most that a sandbox or a build may reach: HOST, *.SUFFIX or CIDR, with any :PORT (repeatable)")
	flags.StringVar(&config.Store, "store", "", "keep tenants' snapshots and builds below `REF`, not in the local store")
	flags.StringVar(&config.VMM, "vmm", "auto", "the VMM of builds: auto, firecracker or qemu")
	flags.StringVar(&config.Kernel, "kernel", "", "the guest kernel of builds and reboots, as sbxbuild takes it")
	flags.StringVar(&config.TLSCert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&config.TLSKey, "tls-key", "", "the certificate's private key `FILE`")
	flags.BoolVar(&config.Insecure, "insecure-http", false, "serve plain HTTP on an address that is not loopback")
	flags.StringVar(&config.Domain, "domain", "", "guests' ports are PORT-ID.`DOMAIN` (default: localhost, with the port of --listen)")
	flags.BoolVar(&config.PrivatePorts, "private-ports", false, "make every guest's ports need its traffic token")
	flags.StringVar(&config.StatusAddress, "status-address", "", "also serve /healthz and /metrics on `HOST:PORT`")
	flags.StringVar(&config.AuditLog, "audit-log", "", "append a line for each call to `FILE` (default: gateway.jsonl among the host's logs)")
	flags.StringArrayVar(&options.Keys, "key", nil, "refuse templates that no public key in `FILE` signed (repeatable)")
	flags.BoolVar(&options.AllowEmulated, "allow-emulated", false, "take an emulated template on a host that can run Firecracker")
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return cmd
}

// announce gives every variable, since one that is unset leads an SDK to E2B's cloud.
func announce(cmd *cobra.Command, config gate.Config, url string) {
	variables := map[string]string{"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_VOLUME_API_URL": url, "E2B_DOMAIN": "localhost"}
	config.Log.Info("listening on " + url)
	if all, err := gate.Keys(config.Dirs).List(); err == nil && len(all) == 0 {
		config.Log.Info("there is no key yet: `sbxgate key add NAME` prints one, for E2B_API_KEY")
	}
	_ = cli.Print(cmd, variables, func(w io.Writer) { // it serves all the same
		fmt.Fprintf(w, "export E2B_API_URL=%s E2B_SANDBOX_URL=%[1]s E2B_VOLUME_API_URL=%[1]s E2B_DOMAIN=localhost\n", url)
	})
}
