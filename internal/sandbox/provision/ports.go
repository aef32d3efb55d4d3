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
	go Serve(listener, func(conn wire.Conn) {
		defer context.AfterFunc(open, func() { _ = conn.Close() })()
		// If nothing listens in the guest, the client sees its connection close.
		if stream, err := r.Guest.Dial(ctx, port.Guest); err == nil {
			wire.Splice(conn, stream)
		}
	})
	return sandbox.Port{Address: listener.Addr().String(), Guest: port.Guest}, nil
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
