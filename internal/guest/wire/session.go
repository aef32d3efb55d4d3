package wire

import (
	"bufio"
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
	// MaxStreams bounds the streams that are open at once.
	MaxStreams = 1024
)

// ErrClosed means that the channel has ended, as it does when a VM stops.
var ErrClosed = errors.New("the channel to the guest is closed")

// Session multiplexes streams over one channel. Only the host opens streams,
// so a guest can make it hold nothing that it did not ask for.
type Session struct {
	channel io.ReadWriteCloser

	writing sync.Mutex
	frame   []byte

	mu      sync.Mutex
	streams map[uint32]*Stream
	lastID  uint32
	err     error
}

// NewSession returns a session that does nothing until Serve is called.
func NewSession(channel io.ReadWriteCloser) *Session {
	return &Session{channel: channel, streams: map[uint32]*Stream{}}
}

// Serve reads the channel until it fails, then ends every stream and returns
// the cause. accept is nil on the host. It runs on Serve's goroutine, so that a
// quick request wakes no other thread, and must not wait for the peer.
func (s *Session) Serve(accept func(stream *Stream, request []byte)) error {
	r := bufio.NewReaderSize(s.channel, headerSize+maxFrameData)
	for {
		if err := s.readFrame(r, accept); err != nil {
			return s.fail(err)
		}
	}
}

func (s *Session) readFrame(r *bufio.Reader, accept func(*Stream, []byte)) error {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return err
	}
	kind, id, value := header[0], binary.BigEndian.Uint32(header[1:]), binary.BigEndian.Uint32(header[5:])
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
		stream = s.add(id)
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

// Open starts a stream with a request.
func (s *Session) Open(request []byte) (*Stream, error) {
	if len(request) > MaxMessage {
		return nil, fmt.Errorf("a request of %d bytes is over the limit of %d", len(request), MaxMessage)
	}
	s.mu.Lock()
	if err := s.err; err != nil {
		s.mu.Unlock()
		return nil, err
	}
	if len(s.streams) >= MaxStreams {
		s.mu.Unlock()
		return nil, fmt.Errorf("the sandbox has %d commands and connections open: close some", MaxStreams)
	}
	for s.lastID++; s.streams[s.lastID] != nil; {
		s.lastID++
	}
	stream := s.add(s.lastID)
	s.mu.Unlock()
	return stream, s.write(stream, frameOpen, len(request), request)
}

func (s *Session) add(id uint32) *Stream {
	stream := &Stream{session: s, id: id, credit: window}
	stream.changed.L = &stream.mu
	s.streams[id] = stream
	return stream
}

// forget takes a stream out of the session; it writes no frame afterwards.
func (s *Session) forget(stream *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.streams[stream.id] == stream {
		delete(s.streams, stream.id)
	}
}

// AbortStreams ends every stream but keep without telling the peer. Once it returns,
// none of them writes to the channel again. Both sides call it before a
// snapshot, so that no clone is born with half a conversation.
func (s *Session) AbortStreams(keep *Stream) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.endStreams(keep, ErrClosed)
}

func (s *Session) endStreams(keep *Stream, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, stream := range s.streams {
		if stream != keep {
			delete(s.streams, id)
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
	cause = s.err
	s.mu.Unlock()
	if first {
		s.endStreams(nil, cause)
		_ = s.channel.Close() // the session is over either way
	}
	return cause
}

func (s *Session) write(stream *Stream, kind byte, value int, payload []byte) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.mu.Lock()
	open, err := s.streams[stream.id] == stream, s.err
	s.mu.Unlock()
	if err != nil {
		return err
	}
	if !open {
		return io.ErrClosedPipe
	}
	if kind == frameClose {
		s.forget(stream)
	}
	s.frame = binary.BigEndian.AppendUint32(append(s.frame[:0], kind), stream.id)
	s.frame = append(binary.BigEndian.AppendUint32(s.frame, uint32(value)), payload...)
	if _, err := s.channel.Write(s.frame); err != nil {
		return s.fail(err)
	}
	return nil
}
