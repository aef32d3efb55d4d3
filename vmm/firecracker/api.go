package firecracker

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// maxReply bounds one reply of the API.
const maxReply = 64 << 10

var errEnded = errors.New("Firecracker has ended") //nolint:staticcheck // a proper noun

type object = map[string]any

// request is one call of the API. Each uses only fields that 1.15 knows:
// Firecracker refuses unknown ones.
type request struct {
	method, path string
	body         any
}

// api is a connection to Firecracker's HTTP API.
type api struct {
	conn *net.UnixConn
	peer unix.Ucred // Firecracker's process and user
}

// dialAPI waits for the Firecracker launched in dir to listen.
func dialAPI(ctx context.Context, dir string) (*api, error) {
	for wait := newBackoff(); ; {
		conn, err := unixsock.Dial(filepath.Join(dir, workDir, apiSocket))
		switch {
		case err == nil:
			peer, _ := unixsock.Peer(conn)
			return &api{conn, peer}, nil
		case !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ECONNREFUSED):
			return nil, err
		case hasEnded(dir):
			return nil, errEnded
		}
		if err := wait.pause(ctx); err != nil {
			return nil, err
		}
	}
}

func hasEnded(dir string) bool {
	pid, err := launch.PID(dir)
	return err == nil && unix.Kill(pid, 0) == unix.ESRCH
}

func (a *api) call(ctx context.Context, requests ...request) error {
	for _, r := range requests {
		if err := launch.Exchange(ctx, a.conn, func() error { return a.roundTrip(r) }); err != nil {
			return fmt.Errorf("%s %s: %w", r.method, r.path, err)
		}
	}
	return nil
}

func (a *api) roundTrip(r request) error {
	body, err := json.Marshal(r.body)
	if err != nil {
		return err
	}
	req, err := http.NewRequest(r.method, "http://localhost"+r.path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if err := req.Write(a.conn); err != nil {
		return fmt.Errorf("%w: %w", errEnded, err)
	}
	resp, err := http.ReadResponse(bufio.NewReader(io.LimitReader(a.conn, maxReply)), req)
	if err != nil {
		return fmt.Errorf("%w: %w", errEnded, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 == 2 {
		return nil
	}
	var fault struct {
		Message string `json:"fault_message"`
	}
	_ = json.NewDecoder(resp.Body).Decode(&fault) // else the status has to do
	return errors.New(cmp.Or(fault.Message, resp.Status))
}

// backoff paces a poll so that it adds a sixteenth, at most, to a long wait.
type backoff struct{ start time.Time }

func newBackoff() backoff { return backoff{time.Now()} }

func (b backoff) pause(ctx context.Context) error {
	// The runtime's timers would round these pauses up to a millisecond.
	pause := min(max(time.Since(b.start)/16, 100*time.Microsecond), 50*time.Millisecond)
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil)
	return context.Cause(ctx)
}
