package proc

import (
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// output passes what a process writes to those who listen, and keeps the end of it.
// The process waits for its slowest listener, so that none misses a byte.
type output struct {
	keep int

	mu        sync.Mutex
	kept      []byte
	spans     []span      // divide kept between stdout and stderr
	listeners []*listener // replaced, never changed
}

type span struct {
	kind wire.Kind
	size int32
}

type listener struct {
	*wire.Messages
	// replaying holds live output back until the kept output has been sent.
	replaying sync.RWMutex
}

func (o *output) write(kind wire.Kind, p []byte) {
	o.mu.Lock()
	if o.keep > 0 {
		o.record(kind, p)
	}
	listeners := o.listeners
	o.mu.Unlock()
	for _, l := range listeners {
		l.replaying.RLock()
		_, _ = l.Writer(kind).Write(p) // it may have just left
		l.replaying.RUnlock()
	}
}

func (o *output) record(kind wire.Kind, p []byte) {
	if len(o.spans) == 0 || o.spans[len(o.spans)-1].kind != kind {
		o.spans = append(o.spans, span{kind: kind})
	}
	o.spans[len(o.spans)-1].size += int32(len(p))
	o.kept = append(o.kept, p...)
	for len(o.kept) > o.keep {
		n := min(len(o.kept)-o.keep, int(o.spans[0].size))
		o.kept = o.kept[n:]
		if o.spans[0].size -= int32(n); o.spans[0].size == 0 {
			o.spans = o.spans[1:]
		}
	}
}

func (o *output) size() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.kept)
}

// listen sends m all output from now on, after a greeting unless that is nil, and
// with replay after what is kept.
func (o *output) listen(m *wire.Messages, greeting wire.Record, replay bool) (leave func()) {
	l := &listener{Messages: m}
	l.replaying.Lock()
	defer l.replaying.Unlock()
	o.mu.Lock()
	o.listeners = append(slices.Clip(o.listeners), l)
	kept, spans := o.kept, slices.Clone(o.spans) // kept only ever grows at its end
	o.mu.Unlock()
	// A stream that fails here is seen to have ended by its reader.
	if greeting != nil {
		_ = m.Send(wire.KindStarted, wire.Encode(greeting))
	}
	for ; replay && len(spans) > 0; spans = spans[1:] {
		_, _ = m.Writer(spans[0].kind).Write(kept[:spans[0].size])
		kept = kept[spans[0].size:]
	}
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.listeners = slices.DeleteFunc(slices.Clone(o.listeners), func(other *listener) bool { return other == l })
	}
}

// outputWriter is one of a process's two outputs.
type outputWriter struct {
	*output
	kind wire.Kind
}

func (w outputWriter) Write(p []byte) (int, error) {
	if len(p) > 0 {
		w.write(w.kind, p)
	}
	return len(p), nil
}

// forwardOutput sends what f yields until its end or its read deadline. Writers
// that remain after that are read in the background, so that none blocks or dies.
func forwardOutput(w io.Writer, f *os.File) {
	buf := wire.Buffers.Get().(*[wire.Chunk]byte)
	defer wire.Buffers.Put(buf)
	for {
		n, err := f.Read(buf[:])
		_, _ = w.Write(buf[:n]) // it never fails
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			_ = f.Close()
			return
		}
	}
	// A slow host may have left the command's own last output in the pipe.
	_ = f.SetReadDeadline(time.Time{})
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			const largestPipe = 1 << 20
			for total := 0; total < largestPipe; {
				n, _ := unix.Read(int(fd), buf[:])
				if n <= 0 {
					return
				}
				_, _ = w.Write(buf[:n])
				total += n
			}
		})
	}
	go func() {
		defer f.Close()
		_, _ = io.Copy(w, f)
	}()
}
