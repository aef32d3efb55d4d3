// Package guest is the host's side of the guest protocol. The guest is not
// trusted: all that it sends is bounded and checked.
package guest

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Opener starts a stream to the agent with a request.
type Opener func(ctx context.Context, request []byte) (wire.Conn, error)

// Client makes requests of one guest's agent. It is safe for concurrent use.
type Client struct{ open Opener }

// NewClient returns a client that reaches the agent through open.
func NewClient(open Opener) *Client { return &Client{open} }

// withStream runs talk on a new stream, which is closed when ctx ends.
func (c *Client) withStream(ctx context.Context, op wire.Op, args wire.Record, talk func(*wire.Messages) error) error {
	conn, err := c.open(ctx, wire.Request(op, args))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	return explain(ctx, op, talk(wire.NewMessages(conn)))
}

func explain(ctx context.Context, op wire.Op, err error) error {
	_, fromGuest := errors.AsType[*wire.Failure](err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case fromGuest && errors.Is(err, syscall.ENOSYS):
		return fmt.Errorf("this template's agent cannot do %q: build the template again with this release: %w", op.String(), err)
	case !fromGuest && (errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)):
		return wire.ErrClosed
	}
	return err
}

// call makes a request that has one reply. result may be nil.
func (c *Client) call(ctx context.Context, op wire.Op, args, result wire.Record) error {
	return c.withStream(ctx, op, args, func(m *wire.Messages) error {
		payload, err := m.Expect(wire.KindDone)
		if err != nil || result == nil {
			return err
		}
		return wire.Decode(payload, result)
	})
}

// Standby readies a guest that has just booted for a snapshot, whose clones each get a Setup.
func (c *Client) Standby(ctx context.Context) error { return c.call(ctx, wire.OpStandby, nil, nil) }

// Setup mounts the image in a guest that has just booted.
func (c *Client) Setup(ctx context.Context, s wire.Setup) (wire.Info, error) {
	var info wire.Info
	err := c.call(ctx, wire.OpSetup, &s, &info)
	return info, err
}

// Renew sets the guest's clock, reseeds its kernel's random generator, and gives
// it a new machine id and the hostname, which has wire.HostnameLength bytes.
func (c *Client) Renew(ctx context.Context, hostname string) error {
	var random [32 + wire.MachineIDLength/2]byte
	_, _ = rand.Read(random[:]) // it never fails
	r := wire.Renew{UnixNano: time.Now().UnixNano(), Seed: random[:32], Hostname: hostname, MachineID: hex.EncodeToString(random[32:])}
	return c.call(ctx, wire.OpRenew, &r, nil)
}

// Lookup resolves USER[:GROUP] against the image.
func (c *Client) Lookup(ctx context.Context, user string) (wire.Account, error) {
	var account wire.Account
	err := c.call(ctx, wire.OpLookup, &wire.Lookup{User: user}, &account)
	return account, err
}

// Prepare mounts, writes and removes files. What it writes to a tmpfs leaves no
// trace in a capture once it is removed or replaced, unless a program read it.
func (c *Client) Prepare(ctx context.Context, p wire.Prepare) error {
	if len(p.Files) > 0 {
		if offered, err := c.prepareSealed(ctx, &p); offered {
			return err
		}
	}
	return c.call(ctx, wire.OpPrepare, &p, nil)
}

// Flush ends the guest's processes and leaves its drives whole. If signal is not
// zero, the recipe's start command is first sent that, and has grace in which to
// end. An agent without wire.CapFlushSignal skips that step.
func (c *Client) Flush(ctx context.Context, signal syscall.Signal, grace time.Duration) error {
	return c.call(ctx, wire.OpFlush, &wire.Flush{Signal: int(signal), Grace: grace}, nil)
}

// Touch has the guest read these ranges of its memory, as far as one request holds them.
func (c *Client) Touch(ctx context.Context, ranges []sparse.Range) error {
	var t wire.Touch
	for _, r := range ranges[:min(len(ranges), wire.MaxTouch)] {
		t.Offsets, t.Lengths = append(t.Offsets, r.Offset), append(t.Lengths, r.Length)
	}
	return c.call(ctx, wire.OpTouch, &t, nil)
}
