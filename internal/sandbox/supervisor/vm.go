package supervisor

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/procuse"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// stepTimeout bounds each wait for the VMM or the agent on the way to ready.
const stepTimeout = 2 * time.Minute

// virtualMachine is a *machine.Machine, or a test's stand-in.
type virtualMachine interface {
	Connect(ctx context.Context) error
	Open(ctx context.Context, request []byte) (wire.Conn, error)
	Attach(ctx context.Context, role, path string) error
	ServeNetwork(config egress.Config) error
	// Wait returns why the channel to the agent ended.
	Wait() error
	Err() error
	Use() (procuse.Use, error)
	// Describe returns what a capture is tied to, given what its template was.
	Describe(template snapshotfmt.Platform) (snapshotfmt.Platform, error)
	// OutOfMemory reports whether the host's kernel is likely to have killed the VMM.
	OutOfMemory() bool
	Explain(err error) error
	Console() *printable.Tail
	Freeze(ctx context.Context) (frozenMachine, error)
	Close() error
}

// frozenMachine is a *machine.Frozen.
type frozenMachine interface {
	Save(ctx context.Context, pages, state string) error
	Changed(ctx context.Context) ([]sparse.Range, error)
	Thaw(ctx context.Context) error
}

type realMachine struct {
	*machine.Machine
	driver vmm.Driver
	pid    int
	// kills is oomKills as it was lately, while the VMM ran.
	kills *atomic.Value
}

func (m realMachine) OutOfMemory() bool { return m.KilledForMemory() || m.kills.Load() != oomKills() }

func (m realMachine) Freeze(ctx context.Context) (frozenMachine, error) { return m.Machine.Freeze(ctx) }

func (m realMachine) Use() (procuse.Use, error) { return procuse.Of(m.pid) }

func (m realMachine) Describe(template snapshotfmt.Platform) (snapshotfmt.Platform, error) {
	p, err := platform.Describe(m.driver, nil, "")
	p.GuestCPU, p.CPUTemplate = template.GuestCPU, template.CPUTemplate
	return p, err
}

func (m realMachine) Wait() error { return m.Channel().Wait() }

func (m realMachine) Open(ctx context.Context, request []byte) (wire.Conn, error) {
	return m.Channel().Open(ctx, request)
}

// open sends the agent only what it understands whole.
func (s *supervisor) open(ctx context.Context, request []byte) (wire.Conn, error) {
	if err := control.RequireOfAgent(s.spec.Bundle.Config.Agent, wire.Needs(request)...); err != nil {
		return nil, err
	}
	return s.vm.Open(ctx, request)
}

// agent is the guest, with a bound on each wait. It is a provision.Guest.
type agent struct {
	virtualMachine
	*guest.Client
	owner *supervisor
}

func (a agent) step(ctx context.Context, problem string, do func(context.Context) error) error {
	late := errors.New(problem + " within " + stepTimeout.String())
	ctx, cancel := context.WithTimeoutCause(ctx, stepTimeout, late)
	defer cancel()
	err := do(ctx)
	if errors.Is(err, late) {
		return fmt.Errorf("%w%s", late, a.Console().Quote("the console ended with"))
	}
	return err
}

func (a agent) Attach(ctx context.Context, role, path string) error {
	return a.step(ctx, "the VMM did not take the "+role+" drive", func(ctx context.Context) error { return a.virtualMachine.Attach(ctx, role, path) })
}

func (a agent) Prepare(ctx context.Context, p wire.Prepare) error {
	return a.step(ctx, "the guest did not take them", func(ctx context.Context) error { return a.Explain(a.Client.Prepare(ctx, p)) })
}

func (a agent) renew(ctx context.Context) error {
	return a.step(ctx, "the guest's agent did not answer", func(ctx context.Context) error {
		if a.owner.spec.Resume != "" {
			return a.Explain(a.Refresh(ctx))
		}
		return a.Explain(a.Renew(ctx, a.owner.resources.ID))
	})
}

func (a agent) Dial(ctx context.Context, port int) (wire.Conn, error) {
	if _, err := a.owner.awaitCommands(); err != nil {
		return nil, err
	}
	return a.DialStream(ctx, port)
}
