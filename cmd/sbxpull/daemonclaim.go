package main

import (
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
)

// claimFromDaemon takes a sandbox from the node daemon, if one is running.
func claimFromDaemon(*cobra.Command, *host.Host, string, host.StartOptions) (id string, ok bool, err error) {
	return "", false, nil
}
