package dockerfile

import (
	"cmp"
	"context"
	"fmt"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"golang.org/x/crypto/ssh/agent"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	defaultAgent = "default"
	// maxAgentClients is how many of a step's connections to one agent are served at once.
	maxAgentClients = 16
)

// planSSH gives a step a socket that leads to an SSH agent on the host.
func (p *planner) planSSH(a *runAction, m *instructions.Mount, mount wire.Mount) error {
	id := cmp.Or(m.CacheID, defaultAgent)
	lent, given := p.opts.SSH[id]
	switch {
	case m.Source != "":
		return invalidf("an ssh mount has no source: write id=%s", m.Source)
	case !given && m.Required && !p.linting:
		return invalidf("the SSH agent %s is required: pass --ssh %[1]s, or --ssh %[1]s=KEYFILE", id)
	case !given:
		a.missing = append(a.missing, "the SSH agent "+id)
		return nil
	case m.Target == "":
		mount.Target = fmt.Sprint("/run/buildkit/ssh_agent.", len(a.agents))
	}
	if _, set := variables(a.command.Env).Get("SSH_AUTH_SOCK"); !set {
		a.command.Env = variables(a.command.Env).with("SSH_AUTH_SOCK", mount.Target)
	}
	mount.Socket, mount.ReadOnly, mount.Mode = true, false, cmp.Or(mount.Mode, 0o600)
	a.agents[mount.Target] = lent
	a.read.add("the SSH agent at "+mount.Target, id)
	a.addMount(mount)
	return nil
}

// serveAgent answers the clients of a socket in the guest, until ctx or the guest ends.
func serveAgent(ctx context.Context, g *guest.Client, socket string, lent agent.Agent) {
	var clients errgroup.Group
	clients.SetLimit(maxAgentClients)
	for {
		conn, err := g.Accept(ctx, socket)
		if err != nil {
			return
		}
		clients.Go(func() error {
			defer conn.Close()
			return agent.ServeAgent(lent, conn)
		})
	}
}
