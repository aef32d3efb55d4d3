package wire

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
)

// A frame is a type (1 byte), a stream id (4), a value (4), and for frameOpen
// and frameData that many bytes.
const (
	frameOpen   = iota + 1 // host to guest only: the request
	frameData              // never more than the receiver's credit
	frameCredit            // the value is how many more bytes may be sent
	frameEnd               // the sender will write no more
	frameClose             // the sender will neither write nor read

	headerSize   = 9
	maxFrameData = 64 << 10
	// window is each stream's credit, and so the most that it buffers.
	window = 256 << 10
)

// ErrClosed means that the channel has ended, as it does when a VM stops.
var ErrClosed = errors.New("the channel to the guest is closed")

// Session multiplexes streams over one channel. Only the host opens streams,
// so a guest can make it hold nothing that it did not ask for.
type Session struct {
	// turn holds a token while a frame is written, and while the session is held.
	turn  chan struct{}
	frame []byte
	done  chan struct{}

	mu      sync.Mutex
	changed sync.Cond // of channel, holder and err
	channel io.ReadWriteCloser
	moves   int     // how often channel was replaced
	holder  *Stream // see hold.go
	streams map[uint32]*Stream
	open    [len(budgets)]int
	lastID  uint32
	err     error
}

// NewSession returns a session that does nothing until Serve is called.
func NewSession(channel io.ReadWriteCloser) *Session {
	s := &Session{channel: channel, streams: map[uint32]*Stream{}, turn: make(chan struct{}, 1), done: make(chan struct{})}
	s.changed.L = &s.mu
	return s
}

// Serve reads the channel until it fails, then ends every stream and returns
// the cause. accept is nil on the host. It runs on Serve's goroutine, so that a
// quick request wakes no other thread, and must not wait for the peer.
func (s *Session) Serve(accept func(stream *Stream, request []byte)) error {
	channel, moves := s.channelAfter(-1)
	r := bufio.NewReaderSize(channel, headerSize+maxFrameData)
	for {
		err := s.readFrame(r, accept)
		if err == nil {
			continue
		}
		if errors.Is(err, ErrProtocol) {
			return s.fail(err)
		}
		if channel, moves = s.channelAfter(moves); channel == nil {
			return s.fail(err)
		}
		r.Reset(channel)
	}
}

func (s *Session) readFrame(r *bufio.Reader, accept func(*Stream, []byte)) error {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return err
	}
	kind, id, value := header[0], binary.BigEndian.Uint32(header[1:]), binary.BigEndian.Uint32(header[5:])
	if accept != nil {
		s.wake(kind)
	}
	s.mu.Lock()
	stream := s.streams[id]
	s.mu.Unlock()

	switch {
	case kind == frameOpen && accept != nil && stream == nil && value <= MaxMessage:
		request := make([]byte, value)
		if _, err := io.ReadFull(r, request); err != nil {
			return err
		}
		s.mu.Lock()
		stream = s.add(id, accepted)
		s.mu.Unlock()
		accept(stream, request)
	case kind == frameData && value <= maxFrameData:
		data, err := r.Peek(int(value))
		if err == nil && stream != nil {
			err = stream.receive(data)
		}
		if err != nil {
			return err
		}
		_, _ = r.Discard(len(data)) // it was just peeked
	case kind == frameCredit || kind == frameEnd || kind == frameClose:
		if stream != nil { // else it crossed our close
			return stream.control(kind, value)
		}
	default:
		return fmt.Errorf("%w: a frame of type %d with value %d", ErrProtocol, kind, value)
	}
	return nil
}

// Open starts a stream with a request. ctx bounds the wait for the channel.
func (s *Session) Open(ctx context.Context, request []byte) (*Stream, error) {
	stream, err := s.reserve(ctx, request)
	if err != nil {
		return nil, err
	}
	s.send(stream, frameOpen, len(request), request)
	return stream, nil
}

// reserve returns a new stream that has the turn to write.
func (s *Session) reserve(ctx context.Context, request []byte) (*Stream, error) {
	if len(request) > MaxMessage {
		return nil, fmt.Errorf("a request of %d bytes is over the limit of %d", len(request), MaxMessage)
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	class := classOf(request)
	s.mu.Lock()
	if err := cmp.Or(s.err, class.admit(s.open[class])); err != nil {
		s.mu.Unlock()
		return nil, err
	}
	for s.lastID++; s.streams[s.lastID] != nil; {
		s.lastID++
	}
	stream := s.add(s.lastID, class)
	s.mu.Unlock()
	if err := s.takeTurn(stream, ctx.Done()); err != nil {
		stream.Drop()
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return stream, nil
}

func (s *Session) add(id uint32, class class) *Stream {
	stream := &Stream{session: s, id: id, class: class, credit: window, closed: make(chan struct{})}
	stream.changed.L = &stream.mu
	s.streams[id] = stream
	s.open[class]++
	return stream
}

// forget takes a stream out of the session; it writes no frame afterwards.
func (s *Session) forget(stream *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(stream)
}

func (s *Session) remove(stream *Stream) {
	if s.streams[stream.id] == stream {
		delete(s.streams, stream.id)
		s.open[stream.class]--
	}
}

// AbortStreams ends every stream but keep without telling the peer. No frame of
// theirs follows one that is written afterwards. Both sides call it before a
// snapshot, so that no clone is born with half a conversation.
func (s *Session) AbortStreams(keep *Stream) { s.endStreams(keep, ErrClosed) }

func (s *Session) endStreams(keep *Stream, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, stream := range s.streams {
		if stream != keep {
			s.remove(stream)
			stream.abort(cause)
		}
	}
}

// Close ends the session and its channel.
func (s *Session) Close() error {
	_ = s.fail(io.EOF) // it returns the first cause, which is no failure to close
	return nil
}

func (s *Session) fail(cause error) error {
	if !errors.Is(cause, ErrProtocol) {
		cause = ErrClosed
	}
	s.mu.Lock()
	first := s.err == nil
	if first {
		s.err = cause
	}
	cause, channel := s.err, s.channel
	s.changed.Broadcast()
	s.mu.Unlock()
	if first {
		close(s.done)
		s.endStreams(nil, cause)
		_ = channel.Close() // the session is over either way
	}
	return cause
}

// write sends a frame, unless the stream is closed before its turn comes.
func (s *Session) write(stream *Stream, kind byte, value int, payload []byte) error {
	if err := s.takeTurn(stream, stream.closed); err != nil {
		return err
	}
	s.send(stream, kind, value, payload)
	return nil
}

// writeClose waits for its turn for as long as the session lasts. Until then
// the peer holds the stream, so it still counts.
func (s *Session) writeClose(stream *Stream) {
	if s.takeTurn(stream, nil) == nil {
		s.forget(stream)
		s.send(stream, frameClose, 0, nil)
	}
}

func (s *Session) takeTurn(stream *Stream, cancel <-chan struct{}) error {
	select {
	case s.turn <- struct{}{}:
	case <-cancel:
		return s.whyClosed()
	case <-s.done:
		return s.whyClosed()
	}
	s.mu.Lock()
	open := s.streams[stream.id] == stream && s.err == nil
	s.mu.Unlock()
	if !open {
		<-s.turn
		return s.whyClosed()
	}
	return nil
}

func (s *Session) whyClosed() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.err, io.ErrClosedPipe)
}

// send writes a frame and ends the turn. The host does not wait for that, since
// a guest may never read it; the agent does, so as to wake no other thread.
func (s *Session) send(stream *Stream, kind byte, value int, payload []byte) {
	s.encode(stream, kind, value, payload)
	finish := func() {
		s.flush()
		<-s.turn
	}
	if stream.class == accepted {
		finish()
	} else {
		go finish()
	}
}

func (s *Session) encode(stream *Stream, kind byte, value int, payload []byte) {
	s.frame = binary.BigEndian.AppendUint32(append(s.frame[:0], kind), stream.id)
	s.frame = append(binary.BigEndian.AppendUint32(s.frame, uint32(value)), payload...)
}

func (s *Session) flush() {
	s.mu.Lock()
	channel := s.channel
	s.mu.Unlock()
	if _, err := channel.Write(s.frame); err != nil {
		_ = s.fail(err) // every stream reports it
	}
}
