package guest

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// OnPath makes a request that has one FileInfo for its answer, or nothing: a
// stat, mkdir, move or remove.
func (c *Client) OnPath(ctx context.Context, op wire.Op, r wire.PathRequest) (info wire.FileInfo, err error) {
	err = c.call(ctx, op, &r, &info)
	return info, err
}

// List returns what is in a directory, to r.Depth.
func (c *Client) List(ctx context.Context, r wire.PathRequest) ([]wire.FileInfo, error) {
	return collect[wire.FileInfo](ctx, c, wire.OpList, &r)
}

// Read copies a file to w.
func (c *Client) Read(ctx context.Context, r wire.PathRequest, w io.Writer) error {
	_, inHome := wire.CutHome(r.Path)
	if r.Path != "" && !inHome && r.User == "" && !r.Restricted && r.Offset == 0 && r.Length == 0 {
		// Every agent can do this much.
		return c.receive(ctx, wire.OpExport, &wire.Export{Scope: wire.ScopeContent, Path: r.Path}, math.MaxInt64, w)
	}
	return c.receive(ctx, wire.OpRead, &r, cmp.Or(r.Length, math.MaxInt64), w)
}

var errTooLong = errors.New("the guest sent more than was asked for")

func (c *Client) receive(ctx context.Context, op wire.Op, args wire.Record, limit int64, w io.Writer) error {
	return c.withStream(ctx, op, args, func(m *wire.Messages) error {
		for {
			kind, payload, err := m.Receive()
			switch limit -= int64(len(payload)); {
			case err != nil || kind == wire.KindDone:
				return err
			case kind != wire.KindData:
				return wire.Unexpected(kind)
			case limit < 0:
				return errTooLong
			}
			if _, err := w.Write(payload); err != nil {
				return err
			}
		}
	})
}

// Write copies content into a file, in place.
func (c *Client) Write(ctx context.Context, r wire.PathRequest, content io.Reader) (info wire.FileInfo, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	err = c.withStream(ctx, wire.OpWrite, &r, func(m *wire.Messages) error {
		go func() {
			if err := sendContent(m, content); err != nil {
				cancel(fmt.Errorf("reading what to write: %w", err))
			}
		}()
		payload, err := m.Expect(wire.KindDone)
		return cmp.Or(err, wire.Decode(payload, &info))
	})
	return info, err
}

// sendContent returns only content's own errors. It fills each message, so that a
// small file is one write in the guest, however it is read here.
func sendContent(m *wire.Messages, content io.Reader) error {
	buffered := bufio.NewWriterSize(m.Writer(wire.KindData), wire.Chunk)
	_, err := buffered.ReadFrom(content)
	if err == nil && buffered.Flush() == nil {
		_ = m.Send(wire.KindEnd, nil)
	} else if _, streamErr := buffered.Write(nil); streamErr != nil {
		return nil //nolint:nilerr // the agent's reply says why
	}
	return err
}

// Watcher yields the changes below a directory.
type Watcher struct {
	ctx      context.Context
	messages *wire.Messages
	close    func()
}

// Watch returns once the watch is in place. It lasts until ctx ends, or Close.
func (c *Client) Watch(ctx context.Context, r wire.PathRequest) (*Watcher, error) {
	conn, err := c.open(ctx, wire.Request(wire.OpWatch, &r))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	w := &Watcher{ctx, wire.NewMessages(conn), cancel}
	if _, err := w.messages.Expect(wire.KindStarted); err != nil {
		defer cancel()
		return nil, explain(ctx, wire.OpWatch, err)
	}
	return w, nil
}

// Next waits for an event. It returns io.EOF once the directory is gone.
func (w *Watcher) Next() (event wire.Event, err error) {
	kind, payload, err := w.messages.Receive()
	switch {
	case err != nil:
		return event, explain(w.ctx, wire.OpWatch, err)
	case kind == wire.KindDone:
		return event, io.EOF
	case kind != wire.KindEntry:
		return event, wire.Unexpected(kind)
	}
	if err = wire.Decode(payload, &event); err == nil && (event.Op < wire.Created || event.Op > wire.Synced || event.Op != wire.Synced && !isInside(event.Path)) {
		err = fmt.Errorf("%w: a bad event", wire.ErrProtocol)
	}
	return event, err
}

// Sync asks for an event wire.Synced, which follows all that has happened so far.
func (w *Watcher) Sync() error {
	return explain(w.ctx, wire.OpWatch, w.messages.Send(wire.KindAck, nil))
}

// Close ends the watch.
func (w *Watcher) Close() error {
	w.close()
	return nil
}
