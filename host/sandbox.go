package host

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Sandbox is a restored clone of a template. It is safe for concurrent use.
type Sandbox struct {
	host  *Host
	inner *control.Client
}

// ID names the sandbox on its host.
func (s *Sandbox) ID() string { return s.inner.Info().ID }

// Info describes the sandbox as it was when this value last changed or found it.
func (s *Sandbox) Info() SandboxInfo { return s.inner.Info() }

// Config returns the config of the sandbox's template.
func (s *Sandbox) Config(ctx context.Context) (*snapshotfmt.Config, error) {
	return s.inner.Config(ctx)
}

// Dial connects to a TCP port in the guest. It opens nothing on the host.
func (s *Sandbox) Dial(ctx context.Context, port int) (net.Conn, error) {
	conn, err := s.inner.Guest().Dial(ctx, port)
	return conn, s.inner.Explain(err)
}

// Forward opens a port for as long as the sandbox runs, and returns it with the
// address that it got.
func (s *Sandbox) Forward(ctx context.Context, port Port) (Port, error) {
	port, err := port.Bind()
	if err != nil {
		return Port{}, err
	}
	return s.inner.Forward(ctx, port)
}

// SetTTL stops the sandbox after ttl from now, or with zero, never.
func (s *Sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	if ttl < 0 {
		return fmt.Errorf("%w: the time-to-live %v is negative", ErrInvalidOption, ttl)
	}
	return s.inner.SetTTL(ctx, ttl)
}

// Update changes the sandbox's time-to-live, allowlist, ports and injections while it runs.
func (s *Sandbox) Update(ctx context.Context, u Update) error {
	u, err := u.Bind()
	if err != nil {
		return err
	}
	return s.inner.Update(ctx, u)
}

// Stats returns what the sandbox uses, as the host sees it.
func (s *Sandbox) Stats(ctx context.Context) (Stats, error) { return s.inner.Stats(ctx) }

// Console returns the last 64 KiB of the guest's console, with the supervisor's
// own notices. The guest chooses these bytes: do not send them to a terminal raw.
func (s *Sandbox) Console(ctx context.Context) ([]byte, error) { return s.inner.Console(ctx) }

// Tether makes the sandbox end with this process, as StartOptions.Ephemeral does
// for one that this process starts.
func (s *Sandbox) Tether(ctx context.Context) error { return s.inner.Tether(ctx) }

// Wait returns when the sandbox has ended: nil after Stop, ErrPaused after a
// pause, else why it failed.
func (s *Sandbox) Wait(ctx context.Context) error { return s.inner.Wait(ctx) }

// Stop flushes the state volume, ends the sandbox, running or paused, and removes its files. Stopping
// one that has ended is no error, and removes it from the list. The sandbox is
// told to stop even if ctx has ended; only nil means that it is gone already.
func (s *Sandbox) Stop(ctx context.Context) error { return s.inner.Stop(ctx) }
