package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// stopTimeout is how long a client waits for a supervisor to end by itself.
	stopTimeout = FlushTimeout + 30*time.Second
	// exitTimeout is how long one whose connections have closed gets to finish.
	exitTimeout = 10 * time.Second
)

var errNoAnswer = errors.New("the supervisor did not answer")

func (c *Client) stopRunning(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, stopTimeout, errNoAnswer)
	defer cancel()
	err := c.untilEnd(ctx, MethodStop)
	c.cutTether()
	if !answered(err) && !errors.Is(err, errNoAnswer) && !c.Alive() {
		err = nil
	}
	state.Forget(c.dirs, c.id)
	return err
}

// Stop ends the sandbox, running or paused, and removes its files and any record
// of its failure. It asks even if ctx has ended, and nil means that the sandbox
// is gone. Stopping one that has ended is no error.
func (c *Client) Stop(ctx context.Context) error {
	err := c.stopRunning(ctx)
	if _, notPaused := state.FindPaused(c.dirs, c.id); errors.Is(notPaused, fs.ErrNotExist) && (err != nil || !c.resumed()) {
		return err
	}
	lock, err := state.LockPaused(context.WithoutCancel(ctx), c.dirs, c.id)
	if err != nil {
		return err
	}
	defer lock.Close()
	defer capture.Sweep(c.dirs)
	return errors.Join(c.stopRunning(ctx), state.Unpause(c.dirs, c.id))
}

// resumed is for a sandbox that was just seen to be gone.
func (c *Client) resumed() bool {
	_, err := os.Stat(c.dir)
	return err == nil
}

// Wait returns when the sandbox has ended: nil if it was stopped, else why it failed
// or that it is paused.
func (c *Client) Wait(ctx context.Context) error {
	if err := c.untilEnd(ctx, MethodWait); err != nil {
		return err
	}
	return c.failure()
}

// untilEnd makes a request that is answered when the sandbox is gone. A
// supervisor with no socket is yet to listen, or about to exit.
func (c *Client) untilEnd(ctx context.Context, method string) error {
	for {
		conn, err := c.dial()
		if err == nil {
			peer, _ := unixsock.Peer(conn)
			err = exchange(ctx, conn, Request{Method: method}, new(any))
			_ = conn.Close()
			if errors.Is(err, errNoAnswer) {
				return c.kill(int(peer.Pid))
			}
		}
		if !errors.Is(err, wire.ErrClosed) {
			return err
		}
		if !c.Alive() {
			return nil
		}
		if err := pace.Sleep(ctx, 5*time.Millisecond); err != nil {
			return fmt.Errorf("waiting for sandbox %s to end: %w", c.id, err)
		}
	}
}

// kill takes the id of the process that listens, or 0 if it is in a PID
// namespace that this one cannot see. The id in its record may be another's here.
func (c *Client) kill(pid int) error {
	if pid <= 0 {
		return fmt.Errorf("%w, and is in another PID namespace: kill process %d there", errNoAnswer, c.Info().PID)
	}
	if err := unix.Kill(pid, unix.SIGKILL); err != nil {
		return fmt.Errorf("%w, and could not be killed: %w", errNoAnswer, err)
	}
	c.awaitEnd()
	return fmt.Errorf("%w, and was killed", errNoAnswer)
}

// Alive reports whether the supervisor is running, or may be.
func (c *Client) Alive() bool { return !state.Gone(c.dirs, c.dir) }

func (c *Client) awaitEnd() bool {
	for deadline := time.Now().Add(exitTimeout); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if !c.Alive() {
			return true
		}
	}
	return false
}

func (c *Client) failure() error {
	if _, err := state.FindPaused(c.dirs, c.id); err == nil {
		return c.errPaused()
	}
	r, err := state.Failure(c.dirs, c.id)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		r.Reason = "its record cannot be read: " + err.Error()
	}
	err = fmt.Errorf("sandbox %s %w: %s", c.id, sandbox.ErrStopped, r.Reason)
	if r.Cause == sandbox.CauseDisk {
		return errkind.Mark(err, unix.ENOSPC)
	}
	return err
}

// Explain turns the loss of a connection into the reason why the sandbox ended.
func (c *Client) Explain(err error) error {
	if !errors.Is(err, wire.ErrClosed) {
		return err
	}
	for lost := time.Now(); c.Alive(); time.Sleep(5 * time.Millisecond) {
		// It may have been resumed already, under another supervisor.
		if now, unknown := state.Find(c.dirs, c.id); unknown == nil && (now.State == sandbox.StatePaused || now.State == sandbox.StateRunning && now.Started.After(lost)) {
			return c.errPaused()
		} else if time.Since(lost) > exitTimeout {
			return err
		}
	}
	return cmp.Or(c.failure(), fmt.Errorf("sandbox %s %w", c.id, sandbox.ErrStopped))
}

func (c *Client) errPaused() error {
	return fmt.Errorf("sandbox %s %w: `sbxpull resume %[1]s` runs it again", c.id, sandbox.ErrPaused)
}
