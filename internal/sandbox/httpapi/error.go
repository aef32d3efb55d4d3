package httpapi

import "github.com/sbxkit/sbxkit/internal/base/errkind"

// Error is the body of every failed request.
type Error struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// NewError returns what a client is told of err, and with which status.
func NewError(err error) (*Error, int) {
	code := errkind.Named(err)
	return &Error{code.Name, err.Error()}, code.Status
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the error that the code stands for.
func (e *Error) Unwrap() error { return errkind.FromName(e.Code) }
