package provision

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Forward listens on the host, and returns the port with the address that it got.
func (r *Resources) Forward(ctx context.Context, port sandbox.Port) (sandbox.Port, error) {
	listener, err := net.Listen("tcp", port.Address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return port, errkind.Mark(fmt.Errorf("%s is in use on this host: choose another port, or 0 for any that is free", port.Address), errkind.ErrConflict)
	}
	if err != nil {
		return port, errkind.Mark(fmt.Errorf("forwarding port %d: %w", port.Guest, err), errkind.ErrRefused)
	}
	r.Hold(listener)
	open, closed := context.WithCancel(context.Background())
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listeners == nil {
		r.listeners = map[string]func(){}
	}
	r.listeners[listener.Addr().String()] = func() { closed(); _ = listener.Close() }
	paced := pacedListener{listener, make(chan struct{}, maxDials), open.Done()}
	go Serve(paced, func(conn wire.Conn) {
		defer context.AfterFunc(open, func() { _ = conn.Close() })()
		// If nothing listens in the guest, the client sees its connection close.
		stream, err := r.Guest.Dial(ctx, port.Guest)
		if <-paced.dials; err == nil {
			wire.Splice(conn, stream)
		}
	})
	return sandbox.Port{Address: listener.Addr().String(), Guest: port.Guest}, nil
}

// maxDials is how many connections to one port may wait for the guest to take them.
// Each costs the agent a thread, and this process a descriptor.
const maxDials = 16

// pacedListener leaves the others in the kernel's queue. Whoever gets a connection
// takes from dials when the guest has answered.
type pacedListener struct {
	net.Listener
	dials  chan struct{}
	closed <-chan struct{}
}

func (l pacedListener) Accept() (net.Conn, error) {
	select {
	case l.dials <- struct{}{}:
	case <-l.closed:
		return nil, net.ErrClosed
	}
	conn, err := l.Listener.Accept()
	if err != nil {
		<-l.dials
	}
	return conn, err
}

// ClosePort ends a port that Forward opened, and its connections.
func (r *Resources) ClosePort(port sandbox.Port) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if end := r.listeners[port.Address]; end != nil {
		end()
	}
	delete(r.listeners, port.Address)
}

// Serve handles each connection aside, until the listener is closed.
func Serve(listener net.Listener, serve func(wire.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			time.Sleep(50 * time.Millisecond)
			continue
		}
		go func() {
			defer conn.Close()
			serve(conn.(wire.Conn))
		}()
	}
}
