package host

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/sbxkit/sbxkit/internal/sandbox/supervisor"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

var (
	// ErrNoSandbox means that no sandbox has the id.
	ErrNoSandbox = supervisor.ErrNotFound
	// ErrStopped means that the sandbox has ended. The message gives the reason.
	ErrStopped = supervisor.ErrStopped
)

// Sandbox is a restored clone of a template. It is safe for concurrent use.
type Sandbox struct{ inner *supervisor.Sandbox }

// State is where a sandbox is in its life.
type State string

// The states. A warm sandbox waits in a pool, and a failed one ended without Stop.
const (
	StateStarting = State(supervisor.Starting)
	StateWarm     = State(supervisor.Warm)
	StateRunning  = State(supervisor.Running)
	StateFailed   = State(supervisor.Failed)
)

// SandboxInfo describes a sandbox.
type SandboxInfo struct {
	// ID is also the guest's hostname.
	ID       string `json:"id"`
	Template string `json:"template"`
	Digest   string `json:"digest"`
	// CachedTag says that the store was not asked what Template names now.
	CachedTag bool  `json:"cachedTag,omitempty"`
	State     State `json:"state"`
	// Reason says why it failed.
	Reason string `json:"reason,omitempty"`
	VMM    string `json:"vmm"`
	// PID is its supervisor's.
	PID     int       `json:"pid"`
	VMMPID  int       `json:"vmmPid"`
	Started time.Time `json:"started"`
	Expires time.Time `json:"expires,omitzero"`
	Ports   []Port    `json:"ports,omitempty"`
	// Phases are the parts of the way to ready, in order.
	Phases []Phase `json:"phases,omitempty"`
}

// Phase is one part of a start.
type Phase struct {
	Name string        `json:"name"`
	Took time.Duration `json:"durationNanos"`
}

func describe(i supervisor.Info) SandboxInfo {
	return SandboxInfo{
		ID: i.ID, Template: i.Template, Digest: i.Digest, CachedTag: i.CachedTag, State: State(i.State), Reason: i.Reason,
		VMM: i.VMM, PID: i.PID, VMMPID: i.VMMPID, Started: i.Started, Expires: i.Expires,
		Ports:  convert(i.Ports, func(p supervisor.Port) Port { return Port(p) }),
		Phases: convert(i.Phases, func(p supervisor.Phase) Phase { return Phase(p) }),
	}
}

// ID names the sandbox on its host.
func (s *Sandbox) ID() string { return s.inner.Info().ID }

// Info describes the sandbox as it was when this value last changed or found it.
func (s *Sandbox) Info() SandboxInfo { return describe(s.inner.Info()) }

// Config returns the config of the sandbox's template.
func (s *Sandbox) Config(ctx context.Context) (*snapshotfmt.Config, error) {
	return s.inner.Config(ctx)
}

// Dial connects to a TCP port on the guest's loopback. It opens nothing on the host.
func (s *Sandbox) Dial(ctx context.Context, port int) (net.Conn, error) {
	conn, err := s.inner.Guest().Dial(ctx, port)
	return conn, s.inner.Explain(err)
}

// Forward opens a port for as long as the sandbox runs, and returns it with the
// address that it got.
func (s *Sandbox) Forward(ctx context.Context, port Port) (Port, error) {
	port, err := port.complete()
	if err != nil {
		return Port{}, err
	}
	opened, err := s.inner.Forward(ctx, supervisor.Port(port))
	return Port(opened), err
}

// SetTTL stops the sandbox after ttl from now, or with zero, never.
func (s *Sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	if ttl < 0 {
		return fmt.Errorf("%w: the time-to-live %v is negative", ErrInvalidOption, ttl)
	}
	return s.inner.SetTTL(ctx, ttl)
}

// Console returns the last 64 KiB of the guest's console, with the supervisor's
// own notices. The guest chooses these bytes: do not send them to a terminal raw.
func (s *Sandbox) Console(ctx context.Context) ([]byte, error) { return s.inner.Console(ctx) }

// Tether makes the sandbox end with this process, as StartOptions.Ephemeral does
// for one that this process starts. Keep the Sandbox reachable until Stop.
func (s *Sandbox) Tether(ctx context.Context) error { return s.inner.Tether(ctx) }

// Wait returns when the sandbox has ended: nil after Stop, else why it failed.
func (s *Sandbox) Wait(ctx context.Context) error { return s.inner.Wait(ctx) }

// Stop flushes the state volume, ends the sandbox and removes its files. Stopping
// one that has ended is no error, and removes it from the list.
func (s *Sandbox) Stop(ctx context.Context) error { return s.inner.Stop(ctx) }
