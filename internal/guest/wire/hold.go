package wire

import (
	"bytes"
	"context"
	"io"
)

// A held session has nothing in flight either way and keeps its streams, so its
// guest can be saved and its channel replaced. The host's request is its last
// frame, and the reply is the agent's. The next frame tells the agent who it is:
// the same host closes the request's stream, and a clone's host opens one.
//
// No new type of frame is needed, so an agent that cannot hold just refuses.

// Hold is the host's side of a held session.
type Hold struct {
	// Reply carries the agent's answer. Nothing can be written to it.
	Reply *Stream
	sent  chan struct{}
}

// Hold sends request, and keeps every later frame back until Release.
func (s *Session) Hold(ctx context.Context, request []byte) (*Hold, error) {
	stream, err := s.reserve(ctx, request)
	if err != nil {
		return nil, err
	}
	s.setHolder(stream)
	s.encode(stream, frameOpen, len(request), request)
	h := &Hold{Reply: stream, sent: make(chan struct{})}
	go func() {
		defer close(h.sent)
		s.flush()
	}()
	return h, nil
}

// Release lets the session go on, on next if that is not nil. Call it once.
func (h *Hold) Release(next io.ReadWriteCloser) {
	s := h.Reply.session
	if next != nil && !s.Move(next) {
		_ = next.Close() // the session has ended
	}
	s.setHolder(nil)
	h.Reply.Drop()
	go func() {
		<-h.sent
		s.send(h.Reply, frameClose, 0, nil)
	}()
}

// AnswerHold is the agent's reply to Hold. Call it from Serve's accept.
func (s *Session) AnswerHold(stream *Stream) {
	if s.takeTurn(stream, nil) != nil {
		return
	}
	var reply bytes.Buffer
	_ = NewMessages(&reply).Send(KindDone, nil) // it goes to memory
	s.setHolder(stream)
	stream.Drop()
	s.encode(stream, frameData, reply.Len(), reply.Bytes())
	s.flush()
}

// wake ends the agent's hold, if there is one, at a frame of the given kind.
func (s *Session) wake(kind byte) {
	if s.setHolder(nil) == nil {
		return
	}
	if kind == frameOpen {
		s.AbortStreams(nil)
	}
	<-s.turn
}

// Move puts a held session on another channel, and closes the one that it had.
// It reports false, and does nothing, if the session is not held.
func (s *Session) Move(next io.ReadWriteCloser) bool {
	s.mu.Lock()
	if s.holder == nil || s.err != nil {
		s.mu.Unlock()
		return false
	}
	old := s.channel
	s.channel = next
	s.moves++
	s.changed.Broadcast()
	s.mu.Unlock()
	_ = old.Close() // it carried nothing, and is usually cut already
	return true
}

func (s *Session) setHolder(stream *Stream) (previous *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous, s.holder = s.holder, stream
	s.changed.Broadcast()
	return previous
}

// channelAfter returns the channel that replaced the one of the given move. It
// waits while the session is held, and returns nil if none did.
func (s *Session) channelAfter(move int) (io.ReadWriteCloser, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.moves == move && s.holder != nil && s.err == nil {
		s.changed.Wait()
	}
	if s.moves == move {
		return nil, move
	}
	return s.channel, s.moves
}
