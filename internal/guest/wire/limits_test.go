package wire

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

func mustOpen(t *testing.T, s *Session, op Op) *Stream {
	t.Helper()
	stream, err := s.Open(t.Context(), Request(op, nil))
	if err != nil {
		t.Fatalf("opening %s: %v", op, err)
	}
	return stream
}

func (s *Session) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.streams)
}

func TestAGuestThatDoesNotReadBlocksNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, _ := net.Pipe()
		host := NewSession(near)
		defer host.Close()
		stream := mustOpen(t, host, OpImport)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := host.Open(ctx, Request(OpFlush, nil)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Open gave %v", err)
		}
		if host.count() != 1 {
			t.Error("the stream that was not opened still counts")
		}
		time.AfterFunc(time.Second, func() { _ = stream.Close() })
		if _, err := stream.Write([]byte("data")); !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("Write gave %v", err)
		}
	})
}

func TestEachKindOfStreamHasItsOwnRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := connected(t, func(*Stream, []byte) {})
		for _, op := range []Op{OpDial, OpExec, OpFlush} {
			var last *Stream
			for range budgets[classOf(Request(op, nil))].limit {
				last = mustOpen(t, host, op)
			}
			if _, err := host.Open(t.Context(), Request(op, nil)); !errors.Is(err, errkind.ErrTemporary) {
				t.Errorf("one %s too many gave %v", op, err)
			}
			_ = last.Close()
			synctest.Wait()
			mustOpen(t, host, op)
		}
	})
}

// pair returns the two ends of a connection that can be half closed.
func pair(t *testing.T) (near, far *Stream) {
	accepted := make(chan *Stream)
	near = mustOpen(t, connected(t, func(s *Stream, _ []byte) { accepted <- s }), OpDial)
	return near, <-accepted
}

// plain hides that a Conn is a stream, as for a socket.
type plain struct{ Conn }

func TestSpliceEndsHalfClosedConnectionsThatAreIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, front := pair(t)
		back, server := pair(t)
		go Splice(plain{front}, back)
		time.Sleep(10 * halfClosedIdle)
		if err := client.CloseWrite(); err != nil {
			t.Fatalf("an idle connection that was whole ended: %v", err)
		}
		for range 10 {
			time.Sleep(halfClosedIdle - time.Second)
			if _, err := server.Write([]byte("a")); err != nil {
				t.Fatalf("a slow answer was cut off: %v", err)
			}
		}
		// Nor is a reader idle that takes its time over much data.
		go server.Write(make([]byte, 3*window)) //nolint:errcheck // the reader counts
		time.Sleep(10 * halfClosedIdle)
		if got, err := io.ReadAll(client); len(got) != 10+3*window || err != nil {
			t.Errorf("the client got %d bytes, %v", len(got), err)
		}
		synctest.Wait()
		if host, agent := back.session.count(), server.session.count(); host+agent != 0 {
			t.Errorf("the host still has %d streams, and the agent %d", host, agent)
		}
	})
}

func TestSpliceClosesTheSocketOfAClosedStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, agent := pair(t)
		socket, server := pair(t)
		go Splice(agent, plain{socket})
		_, _ = host.Write([]byte("last words"))
		_ = host.Close()
		synctest.Wait()
		select {
		case <-server.Closed():
		default:
			t.Error("the server's connection is still open")
		}
		if got, _ := io.ReadAll(server); string(got) != "last words" {
			t.Errorf("the server got %q", got)
		}
	})
}
