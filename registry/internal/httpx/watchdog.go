package httpx

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// commitPatience stretches the wait for the answer to an upload, which the
// server must first drain from the network's buffers, check and make durable.
const commitPatience = 3

var errStalled = errors.New("the server stalled")

// watchdog ends a request that keeps us waiting. It runs only while we wait for
// the server: a slow source or a slow consumer is no stall.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	limit  time.Duration
}

func newWatchdog(ctx context.Context, limit time.Duration) *watchdog {
	w := &watchdog{limit: limit}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(limit, func() { w.cancel(errStalled) })
	return w
}

func (w *watchdog) rest() { w.timer.Stop() }

func (w *watchdog) end() {
	w.rest()
	w.cancel(nil)
}

func (w *watchdog) explain(err error) error {
	switch cause := context.Cause(w.ctx); {
	case errors.Is(cause, errStalled):
		return backend.Temporary(fmt.Errorf("%w for %v", errStalled, w.limit))
	case cause != nil:
		return cause
	}
	return classify(err)
}

// download is a response's body.
type download struct {
	body io.ReadCloser
	dog  *watchdog
}

func (d *download) Read(p []byte) (int, error) {
	d.dog.timer.Reset(d.dog.limit)
	n, err := d.body.Read(p)
	d.dog.rest()
	if err != nil && !errors.Is(err, io.EOF) {
		err = d.dog.explain(err)
	}
	return n, err
}

func (d *download) Close() error {
	defer d.dog.end()
	return d.body.Close()
}

// upload is a request's body. net/http may go on reading one after the answer
// has come, which finish prevents.
type upload struct {
	dog *watchdog

	mu   sync.Mutex
	body io.ReadCloser // nil once closed
	err  error
}

func (u *upload) Read(p []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.body == nil {
		return 0, fs.ErrClosed
	}
	u.dog.rest()
	n, err := u.body.Read(p)
	if errors.Is(err, io.EOF) {
		u.dog.timer.Reset(commitPatience * u.dog.limit)
	} else {
		u.dog.timer.Reset(u.dog.limit)
		u.err = err
	}
	return n, err
}

func (u *upload) Close() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.body != nil {
		u.body.Close()
		u.body = nil
	}
	return nil
}

// finish closes the body, and returns the error that reading it gave, if any.
func (u *upload) finish() error {
	u.Close()
	return u.err
}
