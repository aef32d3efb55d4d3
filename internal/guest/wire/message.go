package wire

import (
	"encoding/binary"
	"fmt"
	"io"
	"sync"
)

// Kind says what a message on a stream holds.
type Kind uint8

// Every request ends with KindDone or KindError from the agent.
const (
	KindDone    Kind = iota + 1 // the operation's result, if it has one
	KindError                   // a Failure
	KindData                    // stdin, stdout, or part of a file
	KindStderr                  // stderr
	KindEnd                     // no more stdin, or no more entries
	KindAck                     // one KindData of stdin was consumed
	KindResize                  // a WindowSize
	KindSignal                  // one byte: a signal's number
	KindEntry                   // an Entry, which a regular file's data follows; or a row of a list
	KindStarted                 // a Started: the program runs, or the watch is in place
)

const (
	// MaxMessage bounds one message, and one request.
	MaxMessage = 2 << 20
	// Chunk is the most that senders put in one KindData.
	Chunk = 60 << 10
	// StdinCredit is how many KindData of stdin may await their KindAck. They
	// always fit the agent's queue, so a signal never waits behind unread input.
	StdinCredit = 4
)

// Buffers holds values of *[Chunk]byte. Reusing them keeps a command from dirtying
// pages that clones would share.
var Buffers = sync.Pool{New: func() any { return new([Chunk]byte) }}

// Messages frames a stream. Send may be called from many goroutines.
type Messages struct {
	stream io.ReadWriter
	in     []byte

	mu  sync.Mutex
	out []byte
}

// NewMessages reads no further ahead than the message asked for, so the stream
// can carry plain bytes afterwards.
func NewMessages(stream io.ReadWriter) *Messages { return &Messages{stream: stream} }

// Send writes one message.
func (m *Messages) Send(kind Kind, payload []byte) error {
	if len(payload) > MaxMessage {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", len(payload), MaxMessage)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.out = binary.BigEndian.AppendUint32(append(m.out[:0], byte(kind)), uint32(len(payload)))
	m.out = append(m.out, payload...)
	_, err := m.stream.Write(m.out)
	return err
}

// Receive reads one message, whose payload is valid until the next call. A
// KindError is returned as its *Failure.
func (m *Messages) Receive() (Kind, []byte, error) {
	var header [5]byte
	if _, err := io.ReadFull(m.stream, header[:]); err != nil {
		return 0, nil, unexpected(err)
	}
	kind, size := Kind(header[0]), binary.BigEndian.Uint32(header[1:])
	if size > MaxMessage {
		return 0, nil, fmt.Errorf("%w: a message of %d bytes", ErrProtocol, size)
	}
	if int(size) > cap(m.in) {
		m.in = make([]byte, size)
	}
	payload := m.in[:size]
	if _, err := io.ReadFull(m.stream, payload); err != nil {
		return 0, nil, unexpected(err)
	}
	if kind == KindError {
		failure := new(Failure)
		if err := Decode(payload, failure); err != nil {
			return 0, nil, err
		}
		return 0, nil, failure
	}
	return kind, payload, nil
}

// Expect reads one message, which must be of the given kind.
func (m *Messages) Expect(want Kind) ([]byte, error) {
	kind, payload, err := m.Receive()
	if err == nil && kind != want {
		return nil, Unexpected(kind)
	}
	return payload, err
}

// Unexpected is the error for a message that has no place where it came.
func Unexpected(kind Kind) error {
	return fmt.Errorf("%w: unexpected message of kind %d", ErrProtocol, kind)
}

// A stream may end only after a message that says so.
func unexpected(err error) error {
	if err == io.EOF { //nolint:errorlint // io.ReadFull returns it bare
		return io.ErrUnexpectedEOF
	}
	return err
}

// Writer returns a writer that sends messages of the given kind.
func (m *Messages) Writer(kind Kind) io.Writer { return messageWriter{m, kind} }

type messageWriter struct {
	messages *Messages
	kind     Kind
}

func (w messageWriter) Write(p []byte) (int, error) {
	for sent := 0; sent < len(p); sent += Chunk {
		if err := w.messages.Send(w.kind, p[sent:min(sent+Chunk, len(p))]); err != nil {
			return sent, err
		}
	}
	return len(p), nil
}

// CopyData writes to w the next size bytes, which arrive as KindData messages.
func (m *Messages) CopyData(w io.Writer, size int64) error {
	for size > 0 {
		data, err := m.Expect(KindData)
		if err != nil {
			return err
		}
		if len(data) == 0 || int64(len(data)) > size {
			return fmt.Errorf("%w: a file's data does not match its size", ErrProtocol)
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
		size -= int64(len(data))
	}
	return nil
}
