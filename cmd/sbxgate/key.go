package main

import (
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/gate"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

func init() {
	key := &cobra.Command{
		Use: "key", Short: "Manage API keys, each of which is a tenant", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	key.AddCommand(newAddCommand(), newSetCommand(), keyCommand("ls", "List the keys and their limits", 0, listKeys),
		keyCommand("rm NAME", "Revoke a key, end its sandboxes and delete its templates", 1,
			func(_ *cobra.Command, keys keyring, args []string) error { return keys.Remove(args[0]) }))
	root.AddCommand(key)
}

// keyring is one machine's keys, or a fleet's.
type keyring interface {
	Add(name string, limits tenant.Limits) (string, error)
	Remove(name string) error
	SetLimits(name string, edit func(*tenant.Limits)) error
	List() ([]tenant.Tenant, error)
}

func keyCommand(use, short string, args int, run func(*cobra.Command, keyring, []string) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.ExactArgs(args)}
	fleet := addClusterFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if fleet.given() {
			c, err := fleet.open(logging.New(cli.Logf(cmd)))
			if err != nil {
				return err
			}
			return run(cmd, cluster.Keyring{Context: cmd.Context(), Keys: c.Keys}, args)
		}
		dirs, err := home.Find("")
		if err != nil {
			return err
		}
		return run(cmd, gate.Keys(dirs), args)
	}
	return cmd
}

func addLimitFlags(flags *pflag.FlagSet, l *tenant.Limits) {
	flags.IntVar(&l.Sandboxes, "max-sandboxes", l.Sandboxes, "how many sandboxes may run at once")
	flags.Var(cli.Size(&l.Memory), "max-memory", "the memory of those together")
	flags.IntVar(&l.Builds, "max-builds", l.Builds, "how many builds may run at once")
	flags.Var(cli.Size(&l.Stored), "max-stored", "the size of snapshots, builds, uploads and paused sandboxes")
	flags.IntVar(&l.Rate, "max-rate", l.Rate, "requests a second")
}

func newAddCommand() *cobra.Command {
	limits := tenant.DefaultLimits
	cmd := keyCommand("add NAME", "Print a new key, once", 1, func(cmd *cobra.Command, keys keyring, args []string) error {
		key, err := keys.Add(args[0], limits)
		if err != nil {
			return err
		}
		return cli.Print(cmd, map[string]string{"name": args[0], "key": key}, func(w io.Writer) { fmt.Fprintln(w, key) })
	})
	addLimitFlags(cmd.Flags(), &limits)
	return cmd
}

func newSetCommand() *cobra.Command {
	var given tenant.Limits
	cmd := keyCommand("set NAME", "Change the limits that the flags name", 1, func(cmd *cobra.Command, keys keyring, args []string) error {
		return keys.SetLimits(args[0], func(l *tenant.Limits) {
			for flag, take := range map[string]func(){
				"max-sandboxes": func() { l.Sandboxes = given.Sandboxes },
				"max-memory":    func() { l.Memory = given.Memory },
				"max-builds":    func() { l.Builds = given.Builds },
				"max-stored":    func() { l.Stored = given.Stored },
				"max-rate":      func() { l.Rate = given.Rate },
			} {
				if cmd.Flags().Changed(flag) {
					take()
				}
			}
		})
	})
	addLimitFlags(cmd.Flags(), &given)
	return cmd
}

func listKeys(cmd *cobra.Command, keys keyring, _ []string) error {
	all, err := keys.List()
	if err != nil {
		return err
	}
	return cli.Print(cmd, all, func(w io.Writer) {
		fmt.Fprintln(w, "NAME\tCREATED\tSANDBOXES\tMEMORY\tBUILDS\tSTORED\tRATE")
		for _, t := range all {
			l := t.Limits
			fmt.Fprintf(w, "%s\t%s\t%d\t%s\t%d\t%s\t%d/s\n", t.Name, t.Created.Local().Format(time.DateTime),
				l.Sandboxes, units.FormatSize(l.Memory), l.Builds, units.FormatSize(l.Stored), l.Rate)
		}
	})
}
