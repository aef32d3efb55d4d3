package guest

import (
	"context"
	"io"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Channel is the host's end of the one connection to an agent.
type Channel struct {
	*Client
	session *wire.Session
	done    chan struct{}
	err     error
}

// NewChannel speaks the protocol on conn until either side closes it.
func NewChannel(conn io.ReadWriteCloser) *Channel {
	ch := &Channel{session: wire.NewSession(conn), done: make(chan struct{})}
	ch.Client = NewClient(ch.Open)
	go func() {
		defer close(ch.done)
		ch.err = ch.session.Serve(nil)
	}()
	return ch
}

// Open is the channel's Opener.
func (ch *Channel) Open(ctx context.Context, request []byte) (wire.Conn, error) {
	stream, err := ch.session.Open(ctx, request)
	if err != nil {
		return nil, err
	}
	return stream, nil
}

// Network returns the stream of the guest's Ethernet frames.
func (ch *Channel) Network(ctx context.Context) (io.ReadWriteCloser, error) {
	return ch.Open(ctx, wire.Request(wire.OpNetwork, nil))
}

// settleTime lets a guest's kernel finish what a flush leaves for later, such as
// RCU callbacks and the disks' timers. Otherwise every clone would begin with it.
const settleTime = 500 * time.Millisecond

// Quiesce ends every stream and returns when the guest is fit for a snapshot: its
// disks are flushed, and nothing is in flight in either direction.
func (ch *Channel) Quiesce(ctx context.Context) error {
	ch.session.AbortStreams(nil)
	stream, err := ch.session.Open(ctx, wire.Request(wire.OpQuiesce, nil))
	if err != nil {
		return err
	}
	defer stream.Drop()
	defer context.AfterFunc(ctx, stream.Drop)()
	if _, err = wire.NewMessages(stream).Expect(wire.KindDone); err != nil {
		return explain(ctx, wire.OpQuiesce, err)
	}
	time.Sleep(settleTime)
	return nil
}

// Wait returns why the channel ended.
func (ch *Channel) Wait() error {
	<-ch.done
	return ch.err
}

// Close ends the channel and all its streams.
func (ch *Channel) Close() error { return ch.session.Close() }
