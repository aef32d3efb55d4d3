package api

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"
)

// ReadWithin gives the rest of a request's body a deadline, until the result is called.
func ReadWithin(w http.ResponseWriter, limit time.Duration) (lift func()) {
	control, deadline := http.NewResponseController(w), time.Now().Add(limit)
	_ = control.SetReadDeadline(deadline) // every real connection has deadlines
	return func() {
		// One that has passed stays, or closing the body would wait for its rest.
		if time.Now().Before(deadline) {
			_ = control.SetReadDeadline(time.Time{})
		}
	}
}

// Stream returns a request's body, of any length, whose reads fail when nothing
// has come for BodyTimeout.
func Stream(w http.ResponseWriter, r *http.Request) io.ReadCloser { return stream{r.Body, w} }

type stream struct {
	io.ReadCloser
	w http.ResponseWriter
}

func (s stream) Read(p []byte) (int, error) {
	defer ReadWithin(s.w, BodyTimeout)()
	return s.ReadCloser.Read(p)
}

// BodyError makes a failure to read a request the caller's.
func BodyError(err error) error {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge || err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return Errorf(http.StatusBadRequest, "reading the request's body: %.200v", err)
}
