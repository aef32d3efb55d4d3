package firecracker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// closedPort is a vsock port on which nothing listens.
const closedPort = 1

var errRefused = errors.New("the guest refused the connection")

func (v *vm) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	// Before 1.16, a connection could reach a restored guest ahead of the reset
	// that drops the old ones, and be dropped too. Once the guest has answered
	// anything, it has seen the reset.
	if v.spec.Restore != nil && v.version.Before(1, 16, 0) {
		if conn, err := v.dialPort(ctx, closedPort); err == nil {
			conn.Close()
		}
	}
	for wait := newBackoff(); ; {
		conn, err := v.dialPort(ctx, vmm.AgentPort)
		if err == nil {
			return conn, nil
		}
		if errors.Is(err, errRefused) {
			err = wait.pause(ctx)
		}
		if err != nil {
			return nil, fmt.Errorf("waiting for the guest's agent on vsock: %w", err)
		}
	}
}

func (v *vm) dialPort(ctx context.Context, port int) (net.Conn, error) {
	conn, err := unixsock.Dial(filepath.Join(v.dir, vsockSocket))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errEnded, err)
	}
	// A jailed VMM owns the directory, and could link the name to any socket.
	if peer, _ := unixsock.Peer(conn); peer.Pid != v.api.peer.Pid {
		err = fmt.Errorf("%s is not Firecracker's socket", vsockSocket)
	} else {
		err = launch.Exchange(ctx, conn, func() error { return handshake(conn, port) })
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// handshake reads the reply a byte at a time, since the guest's data follows it.
func handshake(conn io.ReadWriter, port int) error {
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return errRefused
	}
	reply := make([]byte, len("OK 4294967295\n"))
	for i := range reply {
		if _, err := io.ReadFull(conn, reply[i:i+1]); err != nil {
			return errRefused
		}
		if reply[i] == '\n' && bytes.HasPrefix(reply, []byte("OK ")) {
			return nil
		}
	}
	return fmt.Errorf("unexpected vsock reply %q", reply)
}
