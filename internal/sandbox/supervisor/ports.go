package supervisor

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// forward listens on the host. The new port is the last of the Info's.
func (s *supervisor) forward(port Port) (Info, error) {
	listener, err := net.Listen("tcp", port.Address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return Info{}, fmt.Errorf("%s is in use on this host: choose another port, or 0 for any that is free", port.Address)
	}
	if err != nil {
		return Info{}, fmt.Errorf("forwarding port %d: %w", port.Guest, err)
	}
	s.hold(listener)
	go acceptAll(listener, func(conn wire.Conn) {
		if s.info().State != Running || s.awaitFurnished() != nil {
			return
		}
		// If nothing listens in the guest, the client sees its connection close.
		if stream, err := s.machine.Guest.DialStream(s.ctx, port.Guest); err == nil {
			wire.Splice(conn, stream)
		}
	})
	port.Address = listener.Addr().String()
	return s.publish(func(info *Info) { info.Ports = append(info.Ports, port) })
}
