package guest

import (
	"bytes"
	"context"
	"math"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Processes returns the agent's table, oldest first.
func (c *Client) Processes(ctx context.Context) ([]wire.Process, error) {
	return collect[wire.Process](ctx, c, wire.OpProcesses, nil)
}

// collect makes a request that is answered with a list, and bounds that.
func collect[T any, P interface {
	*T
	wire.Record
}](ctx context.Context, c *Client, op wire.Op, args wire.Record) (all []T, err error) {
	err = c.withStream(ctx, op, args, func(m *wire.Messages) error {
		for held := 0; len(all) <= maxChanges && held <= maxChangeBytes; {
			kind, payload, err := m.Receive()
			if err != nil || kind == wire.KindDone {
				return err
			}
			if kind != wire.KindEntry {
				return wire.Unexpected(kind)
			}
			var row T
			if err := wire.Decode(payload, P(&row)); err != nil {
				return err
			}
			// Decoded, an empty item of a list takes up to 32 bytes.
			all, held = append(all, row), held+len(payload)+32*bytes.Count(payload, []byte{0})
		}
		return wire.Invalidf("the list has more than %d entries or %d MiB: ask for less of it", maxChanges, maxChangeBytes>>20)
	})
	return all, err
}

// Attach joins a process of the table, and returns how it ended. If ctx ends
// first, the process runs on.
func (c *Client) Attach(ctx context.Context, request wire.Attach, streams Streams) (Exit, error) {
	request.Stdin = streams.Stdin != nil
	return c.converse(ctx, wire.OpAttach, &request, streams)
}

// Control acts on a running process of the table. Input may have any length.
func (c *Client) Control(ctx context.Context, request wire.Control) error {
	if request.Signal < 0 || request.Signal > lastSignal {
		return wire.Invalidf("signal %d is not from 1 to %d", request.Signal, lastSignal)
	}
	if size := request.Size; min(size.Rows, size.Cols) < 0 || max(size.Rows, size.Cols) > math.MaxUint16 {
		return wire.Invalidf("a terminal cannot have %d rows and %d columns", size.Rows, size.Cols)
	}
	for ; len(request.Input) > wire.Chunk; request.Input = request.Input[wire.Chunk:] {
		part := wire.Control{PID: request.PID, Size: request.Size, Input: request.Input[:wire.Chunk]}
		if err := c.call(ctx, wire.OpControl, &part, nil); err != nil {
			return err
		}
	}
	return c.call(ctx, wire.OpControl, &request, nil)
}

// Usage returns the guest's own account of its resources.
func (c *Client) Usage(ctx context.Context) (usage wire.Usage, err error) {
	err = c.call(ctx, wire.OpUsage, nil, &usage)
	return usage, err
}
