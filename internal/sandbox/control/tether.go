package control

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// tether is a connection whose end stops the sandbox.
type tether interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// AwaitExit is for the caller of Start, before it removes the template's files:
// a stopped sandbox's supervisor may still be making a spare disk beside them.
func (c *Client) AwaitExit() {
	select {
	case <-c.exited:
	case <-time.After(stopTimeout):
	}
}

// Tether makes a detached sandbox end with this process.
func (c *Client) Tether(ctx context.Context) error {
	conn, err := c.dial()
	if err != nil {
		return c.Explain(err)
	}
	if err := exchange(ctx, conn, Request{Method: MethodTether}, new(any)); err != nil {
		_ = conn.Close()
		return c.Explain(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tether != nil {
		return errors.Join(wire.NewMessages(conn).Send(wire.KindEnd, nil), conn.Close())
	}
	c.tether = conn
	return nil
}

// Detach lets the sandbox outlive this process.
func (c *Client) Detach() error {
	tether := c.takeTether()
	if tether == nil {
		return nil
	}
	defer tether.Close()
	if wire.NewMessages(tether).Send(wire.KindEnd, nil) != nil {
		return c.Explain(wire.ErrClosed)
	}
	return nil
}

// cutTether stops a sandbox that was not detached, and waits until it is gone.
func (c *Client) cutTether() {
	tether := c.takeTether()
	if tether == nil {
		return
	}
	defer tether.Close()
	// A supervisor that has ended fails these, which is as good.
	_ = tether.SetDeadline(time.Now().Add(stopTimeout))
	_ = wire.NewMessages(tether).Send(wire.KindSignal, nil)
	_, _ = io.Copy(io.Discard, tether)
}

func (c *Client) takeTether() tether {
	c.mu.Lock()
	defer c.mu.Unlock()
	tether := c.tether
	c.tether = nil
	return tether
}
