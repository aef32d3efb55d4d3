package launch

import (
	"context"
	"net"
	"os"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
)

// Listen binds a Unix socket at path, for a child process to accept on.
func Listen(path string) (*os.File, error) {
	listener, err := unixsock.Listen(path)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// Exchange runs talk, and interrupts its reads and writes on conn if ctx ends.
// An interrupted connection is of no further use.
func Exchange(ctx context.Context, conn net.Conn, talk func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	err := talk()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}
