package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// stopTimeout is how long a client waits for a supervisor to end by itself.
const stopTimeout = flushTimeout + 30*time.Second

// ErrStopped means that a sandbox has ended.
var ErrStopped = errkind.ErrStopped

// Sandbox is a client of one supervisor. It is safe for concurrent use.
type Sandbox struct {
	dirs   home.Dirs
	exited chan struct{} // nil unless this process started it

	mu     sync.Mutex
	info   Info
	tether tether
}

// Info describes the sandbox as this client last saw it.
func (s *Sandbox) Info() Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.info
}

func (s *Sandbox) dir() string { return filepath.Join(s.dirs.Sandboxes(), s.Info().ID) }

// Guest reaches the agent. Commands and copies get the sandbox's environment,
// user and working directory where they name none. Pass errors to Explain.
func (s *Sandbox) Guest() *guest.Client {
	return guest.NewClient(func(_ context.Context, request []byte) (wire.Conn, error) {
		conn, err := s.dial()
		if err != nil {
			return nil, err
		}
		if err := wire.NewMessages(conn).Send(kindGuest, request); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	})
}

func (s *Sandbox) dial() (*net.UnixConn, error) {
	conn, err := unixsock.Dial(filepath.Join(s.dir(), controlSocket))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, wire.ErrClosed
	}
	return conn, err
}

func (s *Sandbox) ask(ctx context.Context, o order, result any) error {
	conn, err := s.dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return exchange(ctx, conn, o, result)
}

func exchange(ctx context.Context, conn net.Conn, o order, result any) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	m := wire.NewMessages(conn)
	err := send(m, kindOrder, o)
	if err == nil {
		err = receive(m, wire.KindDone, result)
	}
	switch {
	case err == nil || answered(err):
		return err
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return wire.ErrClosed
}

// update gives an order that changes the sandbox's Info.
func (s *Sandbox) update(ctx context.Context, o order) (Info, error) {
	var info Info
	if err := s.ask(ctx, o, &info); err != nil {
		return info, s.Explain(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.info = info
	return info, nil
}

// Claim makes a warm sandbox ready for one user. If it fails, the sandbox is stopped.
func (s *Sandbox) Claim(ctx context.Context, options Options) error {
	_, err := s.update(ctx, order{Verb: verbClaim, Options: options})
	if err != nil {
		s.cutTether()
	}
	return err
}

// Forward opens a port, and returns it with the address that it got.
func (s *Sandbox) Forward(ctx context.Context, port Port) (Port, error) {
	info, err := s.update(ctx, order{Verb: verbForward, Port: port})
	if err != nil {
		return Port{}, err
	}
	return info.Ports[len(info.Ports)-1], nil
}

// SetTTL stops the sandbox after ttl from now, or with zero, never.
func (s *Sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	_, err := s.update(ctx, order{Verb: verbTTL, TTL: ttl})
	return err
}

// Config returns the config of the sandbox's template.
func (s *Sandbox) Config(ctx context.Context) (*snapshotfmt.Config, error) {
	var config *snapshotfmt.Config
	err := s.ask(ctx, order{Verb: verbConfig}, &config)
	return config, s.Explain(err)
}

// Console returns the end of the guest's console, as the guest wrote it.
func (s *Sandbox) Console(ctx context.Context) ([]byte, error) {
	var console []byte
	err := s.ask(ctx, order{Verb: verbConsole}, &console)
	return console, s.Explain(err)
}

// Stop flushes the state volume, ends the sandbox and removes its files and any
// record of its failure. Stopping one that has ended is no error.
func (s *Sandbox) Stop(ctx context.Context) error {
	bounded, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	err := s.ask(bounded, order{Verb: verbStop}, new(any))
	if ctx.Err() == nil && bounded.Err() != nil {
		// It holds its socket open, so the id is still its own.
		err = errors.Join(errors.New("the supervisor did not answer, and was killed"), unix.Kill(s.Info().PID, unix.SIGKILL))
		s.awaitEnd()
	}
	s.cutTether()
	if errors.Is(err, wire.ErrClosed) {
		s.awaitEnd()
		err = nil
	}
	_ = os.Remove(failureFile(s.dirs, s.Info().ID)) // most have none
	return err
}

// Alive reports whether the supervisor is running.
func (s *Sandbox) Alive() bool { return !sweep(s.dirs, s.Info().ID) }

// Wait returns when the sandbox has ended: nil if it was stopped, else why it failed.
func (s *Sandbox) Wait(ctx context.Context) error {
	if err := s.ask(ctx, order{Verb: verbWait}, new(any)); ctx.Err() != nil {
		return err
	}
	s.awaitEnd()
	return s.failure()
}

// awaitEnd gives a supervisor whose connections have closed time to finish.
func (s *Sandbox) awaitEnd() bool {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if !s.Alive() {
			return true
		}
	}
	return false
}

func (s *Sandbox) failure() error {
	if r, err := readRecord(failureFile(s.dirs, s.Info().ID)); err == nil {
		return fmt.Errorf("sandbox %s %w: %s", r.ID, ErrStopped, r.Reason)
	}
	return nil
}

// Explain turns the loss of a connection into the reason why the sandbox ended.
func (s *Sandbox) Explain(err error) error {
	if !errors.Is(err, wire.ErrClosed) {
		return err
	}
	if s.awaitEnd() {
		err = fmt.Errorf("sandbox %s %w", s.Info().ID, ErrStopped)
	}
	return cmp.Or(s.failure(), err)
}
