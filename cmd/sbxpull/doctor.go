package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/doctor"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
)

func init() {
	var asProfile bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say whether this machine can restore templates, and how to get what is missing",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			dirs, err := home.Find("")
			if err != nil {
				return err
			}
			if asProfile {
				return printProfile(cmd, dirs)
			}
			report, err := doctor.Host(dirs)
			if err != nil {
				return err
			}
			report.Checks = append(report.Checks, checkPaused(cmd)...)
			return cmp.Or(cli.Print(cmd, report, report.WriteText), report.Err())
		},
	}
	cmd.Flags().BoolVar(&asProfile, "profile", false, "describe this host as JSON, for sbxbuild build --for")
	root.AddCommand(cmd)
}

func printProfile(cmd *cobra.Command, dirs home.Dirs) error {
	profile, err := platform.HostProfile(dirs)
	if err != nil {
		return err
	}
	return cmp.Or(cmd.Flags().Set("json", "true"), cli.Print(cmd, profile, nil))
}

// checkPaused names the paused sandboxes that this host could no longer resume.
func checkPaused(cmd *cobra.Command) (checks []doctor.Check) {
	all, _ := listSandboxes(cmd) // other checks report a home that cannot be read
	for _, info := range all {
		if info.State == host.StatePaused && info.Reason != "" {
			checks = append(checks, doctor.Check{Name: "paused", Status: doctor.Warning, Detail: info.ID + " cannot be resumed here: " + info.Reason})
		}
	}
	return checks
}
