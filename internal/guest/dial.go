package guest

import (
	"context"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// DialStream connects to a TCP port on any of the guest's addresses. ctx bounds only the connecting.
func (c *Client) DialStream(ctx context.Context, port int) (wire.Conn, error) {
	if port < 1 || port > 65535 {
		return nil, fmt.Errorf("port %d is not between 1 and 65535", port)
	}
	return c.connection(ctx, wire.OpDial, &wire.Dial{Port: port})
}

// Accept waits for a program in the guest to connect to a socket that Prepare mounted.
func (c *Client) Accept(ctx context.Context, socket string) (wire.Conn, error) {
	return c.connection(ctx, wire.OpAccept, &wire.PathRequest{Path: socket})
}

func (c *Client) connection(ctx context.Context, op wire.Op, args wire.Record) (wire.Conn, error) {
	conn, err := c.open(ctx, wire.Request(op, args))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	_, err = wire.NewMessages(conn).Expect(wire.KindDone)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, explain(ctx, op, err)
	}
	return conn, nil
}

// Dial is DialStream for callers that need deadlines.
func (c *Client) Dial(ctx context.Context, port int) (net.Conn, error) {
	stream, err := c.DialStream(ctx, port)
	if err != nil {
		return nil, err
	}
	if conn, ok := stream.(net.Conn); ok {
		return conn, nil
	}
	near, far, err := socketPair()
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	go wire.Splice(far.(wire.Conn), stream)
	return near, nil
}

func socketPair() (a, b net.Conn, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	near, far := os.NewFile(uintptr(fds[0]), "guest port"), os.NewFile(uintptr(fds[1]), "guest port")
	defer near.Close()
	defer far.Close()
	if a, err = net.FileConn(near); err == nil {
		if b, err = net.FileConn(far); err != nil {
			_ = a.Close()
		}
	}
	return a, b, err
}
