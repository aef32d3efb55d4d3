package control

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// tether is a connection whose end stops the sandbox.
type tether struct {
	conn  io.ReadWriteCloser
	ended chan struct{}
}

// hold keeps conn open until the sandbox ends, even if its Client is collected.
func hold(conn interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}) *tether {
	t := &tether{conn, make(chan struct{})}
	_ = conn.SetDeadline(time.Time{})
	go func() {
		defer close(t.ended)
		defer conn.Close()
		_, _ = io.Copy(io.Discard, conn)
	}()
	return t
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
	c.tether = hold(conn)
	return nil
}

// Detach lets the sandbox outlive this process.
func (c *Client) Detach() error {
	tether := c.takeTether()
	if tether == nil {
		return nil
	}
	defer tether.conn.Close()
	if wire.NewMessages(tether.conn).Send(wire.KindEnd, nil) != nil {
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
	defer tether.conn.Close()
	_ = wire.NewMessages(tether.conn).Send(wire.KindSignal, nil) // a supervisor that has ended fails this, which is as good
	select {
	case <-tether.ended:
	case <-time.After(stopTimeout):
	}
}

func (c *Client) takeTether() *tether {
	c.mu.Lock()
	defer c.mu.Unlock()
	tether := c.tether
	c.tether = nil
	return tether
}
