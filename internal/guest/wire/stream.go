package wire

import (
	"bytes"
	"fmt"
	"io"
	"sync"
)

// Conn is a byte stream whose sending half can be closed alone.
type Conn interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Stream is a Conn inside a Session. A slow reader holds up its own stream only.
type Stream struct {
	session *Session
	id      uint32
	class   class
	closed  chan struct{} // once either side has closed both directions

	mu       sync.Mutex
	changed  sync.Cond
	received bytes.Buffer
	consumed int // bytes read for which the peer has no new credit yet
	credit   int
	readErr  error // returned once received is empty
	writeErr error
}

func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	for s.received.Len() == 0 && s.readErr == nil {
		s.changed.Wait()
	}
	if s.received.Len() == 0 {
		defer s.mu.Unlock()
		return 0, s.readErr
	}
	n, _ := s.received.Read(p) // it is not empty
	grant := 0
	if s.consumed += n; s.consumed >= window/2 {
		grant, s.consumed = s.consumed, 0
	}
	s.mu.Unlock()
	if grant > 0 {
		_ = s.session.write(s, frameCredit, grant, nil) // a later Read reports the end
	}
	return n, nil
}

func (s *Stream) Write(p []byte) (int, error) {
	sent := 0
	for sent < len(p) {
		s.mu.Lock()
		for s.credit == 0 && s.writeErr == nil {
			s.changed.Wait()
		}
		n, err := min(len(p)-sent, s.credit, maxFrameData), s.writeErr
		s.credit -= n
		s.mu.Unlock()
		if err == nil {
			err = s.session.write(s, frameData, n, p[sent:sent+n])
		}
		if err != nil {
			return sent, err
		}
		sent += n
	}
	return sent, nil
}

// CloseWrite makes the peer read EOF.
func (s *Stream) CloseWrite() error {
	s.end(nil, io.ErrClosedPipe)
	return s.session.write(s, frameEnd, 0, nil)
}

// Close ends both directions; the peer still reads what was written. It does
// not wait for the channel, which a hostile peer may have stopped reading.
func (s *Stream) Close() error {
	s.abort(io.ErrClosedPipe)
	go s.session.writeClose(s)
	return nil
}

// Drop ends the stream without a frame, where both sides know that it is over.
func (s *Stream) Drop() {
	s.session.forget(s)
	s.abort(io.ErrClosedPipe)
}

// Closed is closed once either side has closed the stream, or the session has
// ended. What had arrived by then can still be read.
func (s *Stream) Closed() <-chan struct{} { return s.closed }

func (s *Stream) abort(cause error) { s.end(cause, cause) }

// end records the first reason for which each direction stopped.
func (s *Stream) end(readErr, writeErr error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readErr == nil {
		s.readErr = readErr
	}
	if s.writeErr == nil {
		s.writeErr = writeErr
	}
	if readErr != nil && writeErr != nil {
		select {
		case <-s.closed:
		default:
			close(s.closed)
		}
	}
	s.changed.Broadcast()
}

func (s *Stream) receive(data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.received.Len()+s.consumed+len(data) > window {
		return fmt.Errorf("%w: data beyond the stream's credit", ErrProtocol)
	}
	if s.readErr == nil {
		s.received.Write(data)
		s.changed.Broadcast()
	}
	return nil
}

func (s *Stream) control(kind byte, value uint32) error {
	switch kind {
	case frameEnd:
		s.end(io.EOF, nil)
	case frameClose:
		s.session.forget(s)
		s.end(io.EOF, io.ErrClosedPipe)
	case frameCredit:
		s.mu.Lock()
		defer s.mu.Unlock()
		if int64(s.credit)+int64(value) > window {
			return fmt.Errorf("%w: credit beyond the stream's window", ErrProtocol)
		}
		s.credit += int(value)
		s.changed.Broadcast()
	}
	return nil
}
