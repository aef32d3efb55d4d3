package wire

import (
	"errors"
	"io"
	"sync/atomic"
	"time"
)

// halfClosedIdle is how long a connection may stay silent once one direction has
// ended. A peer that has gone looks the same as one that waits for an answer.
const halfClosedIdle = time.Minute

// Splice copies between a and b until both directions have ended, or one has and
// the other is idle. Then it closes both.
func Splice(a, b Conn) {
	ended := make(chan *direction, 2)
	there, back := &direction{dst: b, src: a}, &direction{dst: a, src: b}
	go func() { there.forward(); ended <- there }()
	go func() { back.forward(); ended <- back }()
	defer func() { _, _ = a.Close(), b.Close() }() // nothing is left to lose

	rest := there
	if <-ended == there {
		rest = back
	}
	// Once the receiver has closed its stream, whatever comes has nowhere to go.
	var unwanted <-chan struct{}
	if stream, ok := rest.dst.(*Stream); ok {
		unwanted = stream.Closed()
	}
	for {
		before := rest.steps.Load()
		select {
		case <-ended:
			return
		case <-unwanted:
			return
		case <-time.After(halfClosedIdle):
		}
		if writing := before%2 == 1; !writing && rest.steps.Load() == before {
			return
		}
	}
}

// direction is one half of a splice.
type direction struct {
	dst, src Conn
	steps    atomic.Uint64 // counts the start and the end of each write
}

// forward has no errors to report: each end sees its own connection fail.
func (d *direction) forward() {
	buf := make([]byte, 32<<10)
	for {
		n, err := d.src.Read(buf)
		if n > 0 {
			d.steps.Add(1)
			if _, err := d.dst.Write(buf[:n]); err != nil {
				return // dst's last words may still be on their way to src
			}
			d.steps.Add(1)
		}
		if errors.Is(err, io.EOF) {
			_ = d.dst.CloseWrite()
			return
		}
		if err != nil {
			_ = d.dst.Close()
			return
		}
	}
}
