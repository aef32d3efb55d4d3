package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Hold returns when nothing is in flight in either direction. Streams stay open,
// and writes and new requests wait until release is called, once, with the
// connection that replaces the channel's or with nil. After an error nothing is held.
func (ch *Channel) Hold(ctx context.Context) (release func(next io.ReadWriteCloser), err error) {
	hold, err := ch.session.Hold(ctx, wire.Request(wire.OpHold, nil))
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, hold.Reply.Drop)()
	if _, err := wire.NewMessages(hold.Reply).Expect(wire.KindDone); err != nil {
		hold.Release(nil)
		return nil, explain(ctx, wire.OpHold, err)
	}
	return hold.Release, nil
}

// Refresh sets the guest's clock and reseeds its kernel's random generator. Unlike
// Renew it keeps the hostname and the machine id. Any agent that can hold can do it.
func (c *Client) Refresh(ctx context.Context) error {
	return c.call(ctx, wire.OpRefresh, &wire.Renew{UnixNano: time.Now().UnixNano(), Seed: randomBytes(32)}, nil)
}

// prepareSealed sends p under a wire.Seal. An agent that does not offer that
// cannot be captured either.
func (c *Client) prepareSealed(ctx context.Context, p *wire.Prepare) (offered bool, err error) {
	seal, err := wire.NewSeal(randomBytes(wire.SealKeySize))
	if err != nil {
		return true, err
	}
	err = c.withStream(ctx, wire.OpSealed, &wire.SealKey{Public: seal.Public()}, func(m *wire.Messages) error {
		peer, err := m.Expect(wire.KindData)
		if err != nil {
			return err
		}
		message := wire.Encode(p)
		if err := seal.Apply(peer, message); err != nil {
			return err
		}
		if err := m.Send(wire.KindData, message); err != nil {
			return err
		}
		_, err = m.Expect(wire.KindDone)
		return err
	})
	return !errors.Is(err, syscall.ENOSYS), err
}

func randomBytes(n int) []byte {
	random := make([]byte, n)
	_, _ = rand.Read(random) // it never fails
	return random
}
