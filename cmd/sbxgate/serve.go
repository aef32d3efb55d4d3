package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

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
	var fleet gate.Fleet
	var options host.Options
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve E2B's API",
		Long: `Serve sandboxes of the local templates, and of those in the list, to callers that
have a key. It prints the variables that lead an SDK here. Sandboxes outlive the
gateway, and have no network but what --allow gives.

With --kubeconfig or --in-cluster it runs none itself, and passes each call to a node.`,
		Args: cobra.NoArgs,
	}
	flags, machine := cmd.Flags(), pflag.NewFlagSet("machine", pflag.ContinueOnError)
	where := addClusterFlags(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		machine.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed && where.given() {
				err = cli.Usagef("a fleet's gateway runs no sandboxes: give --%s to `sbxgate node`", flag.Name)
			}
		})
		switch {
		case err != nil:
			return err
		case where.given() && file != "":
			return cli.Usagef("a fleet's templates are SandboxTemplate resources: remove --file")
		case where.given() != (fleet.Secrets != ""):
			return cli.Usagef("--secrets DIR goes with --kubeconfig or --in-cluster: a fleet's gateway needs both")
		}
		if err := prepare(cmd, &config, &options); err != nil {
			return err
		}
		config.Listening = func(url string) { announce(cmd, config, url, !where.given()) }
		if where.given() {
			if fleet.Cluster, err = where.open(config.Log); err != nil {
				return err
			}
			return gate.RunFront(cmd.Context(), config, fleet)
		}
		if config.Host, err = host.Open(options); err != nil {
			return err
		}
		if file != "" {
			config.Wanted = func() (*host.Wanted, error) {
				wanted, err := host.ReadWanted(file)
				if err != nil {
					return nil, &cli.ExitError{Code: cli.ExitInvalid, Err: err}
				}
				return wanted, nil
			}
		}
		return gate.Run(cmd.Context(), config)
	}
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:3000", "serve on `HOST:PORT`")
	flags.StringVarP(&file, "file", "f", "", "a wanted.yaml: templates to share, and their pools")
	flags.StringVar(&config.TLSCert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&config.TLSKey, "tls-key", "", "the certificate's private key `FILE`")
	flags.BoolVar(&config.Insecure, "insecure-http", false, "serve plain HTTP on an address that is not loopback")
	flags.StringVar(&fleet.Secrets, "secrets", "", "in a fleet, the `DIR` of the certificate that nodes know a gateway by")
	addMachineFlags(machine, &config, &options)
	flags.AddFlagSet(machine)
	addReportFlags(flags, &config)
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return cmd
}

// addMachineFlags adds those of a process that runs sandboxes.
func addMachineFlags(flags *pflag.FlagSet, config *gate.Config, options *host.Options) {
	flags.StringArrayVar(&config.Allow, "allow", nil, "the most that a sandbox or a build may reach: HOST, *.SUFFIX or CIDR, with any :PORT (repeatable)")
	flags.StringVar(&config.Store, "store", "", "keep tenants' snapshots and builds below `REF`, not in the local store")
	flags.StringVar(&config.VMM, "vmm", "auto", "the VMM of builds: auto, firecracker or qemu")
	flags.StringVar(&config.Kernel, "kernel", "", "the guest kernel of builds and reboots, as sbxbuild takes it")
	flags.StringVar(&config.Domain, "domain", "", "guests' ports are PORT-ID.`DOMAIN` (default: localhost, with the gateway's port)")
	flags.BoolVar(&config.PrivatePorts, "private-ports", false, "make every guest's ports need its traffic token")
	flags.StringArrayVar(&options.Keys, "key", nil, "refuse templates that no public key in `FILE` signed (repeatable)")
	flags.BoolVar(&options.AllowEmulated, "allow-emulated", false, "take an emulated template on a host that can run Firecracker")
}

func addReportFlags(flags *pflag.FlagSet, config *gate.Config) {
	flags.StringVar(&config.StatusAddress, "status-address", "", "also serve /healthz, /readyz and /metrics on `HOST:PORT`")
	flags.StringVar(&config.AuditLog, "audit-log", "", "append a line for each call to `FILE`, or - for standard output (default: gateway.jsonl among the host's logs)")
}

func prepare(cmd *cobra.Command, config *gate.Config, options *host.Options) (err error) {
	if config.VMM = strings.ToLower(config.VMM); !slices.Contains([]string{"auto", "firecracker", "qemu"}, config.VMM) {
		return cli.Usagef("unknown VMM %q: use auto, firecracker or qemu", config.VMM)
	}
	options.Logf, options.Supervisor = cli.Logf(cmd), supervisor()
	config.Log = logging.New(options.Logf)
	config.Dirs, err = home.Find("")
	return err
}

// announce gives every variable, since one that is unset leads an SDK to E2B's cloud.
func announce(cmd *cobra.Command, config gate.Config, url string, alone bool) {
	variables := map[string]string{"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_VOLUME_API_URL": url, "E2B_DOMAIN": "localhost"}
	config.Log.Info("listening on " + url)
	if all, err := gate.Keys(config.Dirs).List(); alone && err == nil && len(all) == 0 {
		config.Log.Info("there is no key yet: `sbxgate key add NAME` prints one, for E2B_API_KEY")
	}
	_ = cli.Print(cmd, variables, func(w io.Writer) { // it serves all the same
		fmt.Fprintf(w, "export E2B_API_URL=%s E2B_SANDBOX_URL=%[1]s E2B_VOLUME_API_URL=%[1]s E2B_DOMAIN=localhost\n", url)
	})
}
