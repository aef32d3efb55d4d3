package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Save has the sandbox captured in save.Dir, and calls use with the capture. For
// a pause the guest stands still meanwhile, and runs on if use fails. A sandbox
// that is paused already stays so, and use gets what was saved then.
func (c *Client) Save(ctx context.Context, save Save, use func(*capture.Capture) error) error {
	if err := c.require(MethodSave); err != nil {
		return err
	}
	var used bool
	err := c.Explain(c.saveRunning(ctx, save, func() error {
		saved, err := capture.Read(save.Dir)
		if used = true; err == nil {
			err = use(saved)
		}
		return err
	}))
	if errors.Is(err, sandbox.ErrPaused) && !used {
		err = c.linkPaused(ctx, save, use)
	} else if errors.Is(err, sandbox.ErrPaused) && save.Pause {
		err = nil // its supervisor ended between the pause and its answer
	}
	if paused, notPaused := state.FindPaused(c.dirs, c.id); notPaused == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.record = paused
	}
	return err
}

func (c *Client) saveRunning(ctx context.Context, save Save, use func() error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	conn, err := c.dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	request := Request{Method: MethodSave, Save: save}
	if !save.Pause {
		if err := exchange(ctx, conn, request, new(any)); err != nil {
			return err
		}
		return use()
	}
	m := wire.NewMessages(conn)
	// ctx does not end the wait, so that the caller knows which way it went.
	if err = Send(m, KindRequest, request); err == nil {
		_, err = m.Expect(wire.KindStarted)
	}
	if err != nil {
		return outcome(context.Background(), err)
	}
	go func() {
		for m.Send(wire.KindAck, nil) == nil {
			time.Sleep(FlushTimeout / 6)
		}
	}()
	failure, decision := context.Cause(ctx), wire.KindEnd
	if failure == nil {
		failure = use()
	}
	if failure != nil {
		decision = wire.KindSignal
	}
	_ = m.Send(decision, nil) // the answer shows a failure
	err = Receive(m, wire.KindDone, new(any))
	return cmp.Or(failure, outcome(context.Background(), err))
}

func (c *Client) linkPaused(ctx context.Context, save Save, use func(*capture.Capture) error) error {
	lock, err := state.LockPaused(ctx, c.dirs, c.id)
	if err != nil {
		return err
	}
	var saved *capture.Capture
	r, err := state.FindPaused(c.dirs, c.id)
	if err == nil {
		saved, err = capture.Read(r.Dir)
	}
	if err == nil {
		saved, err = saved.Link(filepath.Join(save.Dir, "paused"))
	}
	_ = lock.Close()
	switch {
	case errors.Is(err, fs.ErrNotExist) && c.Alive(): // it was resumed meanwhile
		return c.Save(ctx, save, use)
	case err != nil:
		return fmt.Errorf("reading the paused sandbox %s: %w", c.id, err)
	}
	if err := save.Check(saved.Options.State, saved.Config.Sandbox.Project); err != nil {
		return err
	}
	return use(saved)
}

// Check refuses a capture that cannot go where it is meant to.
func (s Save) Check(volume string, hasProject bool) error {
	switch {
	case volume != "" && (s.Copies || s.Leaves):
		return errkind.Mark(fmt.Errorf("its memory has the state volume %s mounted, which only one sandbox on one host can have: it can be paused here, but not forked, snapshotted or pushed", volume), errkind.ErrRefused)
	case hasProject && s.Leaves && !s.IncludeProject:
		return errkind.Mark(errors.New("it has a project mounted, whose files would be pushed with it: pass --include-project if they may be"), errkind.ErrRefused)
	}
	return nil
}
