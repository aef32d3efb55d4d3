package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/registry"
)

// daemonPatience is how long a daemon may take to say what it has.
const daemonPatience = 2 * time.Second

// claimFromDaemon takes a warm sandbox from the node daemon, if one is running
// and has one. This process decides which template ref means, by its own keys and
// cache, so a daemon changes only how long the start takes.
func claimFromDaemon(cmd *cobra.Command, h *host.Host, ref string, opts host.StartOptions) (id string, ok bool, err error) {
	daemon, err := client.New("")
	if err != nil {
		return "", false, err
	}
	defer daemon.Close()
	ctx := cmd.Context()
	if !hasWarm(ctx, daemon, ref) {
		return "", false, nil
	}
	digest, err := h.Resolve(ctx, ref, opts)
	if err != nil {
		return "", false, err
	}
	opts.Ephemeral = false // the caller ties it to this process
	sandbox, err := daemon.ClaimWarm(ctx, ref, digest, opts)
	switch {
	case err == nil:
		return sandbox.ID(), true, nil
	// The options are checked here too, so a daemon that refuses them is an older one.
	case errors.Is(err, host.ErrNotWarm), errors.Is(err, client.ErrUnreachable), errors.Is(err, host.ErrInvalidOption):
		return "", false, nil
	}
	return "", false, err
}

func hasWarm(ctx context.Context, daemon *client.Client, ref string) bool {
	ctx, cancel := context.WithTimeout(ctx, daemonPatience)
	defer cancel()
	pools, _ := daemon.Pools(ctx) // most hosts have no daemon
	return slices.ContainsFunc(pools, func(p host.PoolStatus) bool {
		parsed, err := registry.ParseRef(ref)
		return err == nil && p.Template == parsed.String() && p.Idle > 0
	})
}
