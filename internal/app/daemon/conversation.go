package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/pace"
)

// heartbeat is how often a conversation writes to its client. While the request
// is not read, only a failed write shows that the client has gone.
const heartbeat = 5 * time.Second

// conversation streams JSON values both ways at once.
type conversation struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	in      *messages
	w       http.ResponseWriter
	control *http.ResponseController
	helpers sync.WaitGroup

	mu    sync.Mutex
	begun bool
}

// converse reads the request's first value into first, unless that is nil.
func converse(w http.ResponseWriter, r *http.Request, first any) (*conversation, error) {
	c := &conversation{in: newMessages(r.Body), w: w, control: http.NewResponseController(w)}
	if err := c.control.EnableFullDuplex(); err != nil {
		return nil, err
	}
	w.Header().Set("Connection", "close") // the request may never be read to its end
	if first != nil {
		if err := c.in.first(first); err != nil {
			return nil, err
		}
	}
	c.ctx, c.cancel = context.WithCancelCause(r.Context())
	return c, nil
}

// begin sends the status. Until then, a failure can be an ordinary reply.
func (c *conversation) begin() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.begun {
		return
	}
	c.begun = true
	c.w.Header().Set("Content-Type", "application/x-ndjson")
	_ = c.control.Flush() // the first line meets the same fault
	c.helpers.Go(func() {
		for pace.Sleep(c.ctx, heartbeat) == nil {
			_ = c.send(struct{}{}) // a failure ends ctx
		}
	})
}

// listen reads the rest of the request aside. An error ends the conversation.
func (c *conversation) listen(read func() error) {
	c.helpers.Go(func() {
		if err := read(); err != nil {
			c.cancel(err)
		}
	})
}

func (c *conversation) send(line any) error {
	c.begin()
	c.mu.Lock()
	defer c.mu.Unlock()
	err := errors.Join(json.NewEncoder(c.w).Encode(line), c.control.Flush())
	if err != nil {
		c.cancel(err)
	}
	return err
}

// end sends the last line. If there has been none, it returns failure instead.
func (c *conversation) end(last any, failure error) error {
	if failure == nil {
		c.begin()
	}
	c.cancel(nil)
	_ = c.control.SetReadDeadline(time.Now()) // only a closed connection refuses, which ends the reading too
	c.helpers.Wait()
	if !c.begun {
		return failure
	}
	_ = c.send(last) // there is no other way to tell the client
	return nil
}
