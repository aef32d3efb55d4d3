package httpapi

import (
	"errors"
	"io/fs"
	"net/http"
	"syscall"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// Error is the body of every failed request.
type Error struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// Kind ties an error's code to its status, and to what errors.Is finds on both
// sides of the socket.
type Kind struct {
	Code   string
	Status int
	Is     error
}

// Kinds are tried in order. The last is for any other error.
var Kinds = []Kind{
	{"invalid", http.StatusBadRequest, host.ErrInvalidOption},
	{"no_sandbox", http.StatusNotFound, host.ErrNoSandbox},
	{"stopped", http.StatusGone, host.ErrStopped},
	{"not_warm", http.StatusConflict, host.ErrNotWarm},
	{"volume_in_use", http.StatusConflict, host.ErrVolumeInUse},
	{"output_limit", http.StatusUnprocessableEntity, host.ErrOutputLimit},
	{"incompatible", http.StatusUnprocessableEntity, host.ErrIncompatible},
	{"untrusted", http.StatusForbidden, sign.ErrUntrusted},
	{"no_template", http.StatusNotFound, registry.ErrNotFound},
	{"store_denied", http.StatusBadGateway, registry.ErrDenied},
	{"temporary", http.StatusServiceUnavailable, registry.ErrTemporary},
	{"no_file", http.StatusNotFound, fs.ErrNotExist},
	{"permission", http.StatusForbidden, fs.ErrPermission},
	{"port_closed", http.StatusBadGateway, syscall.ECONNREFUSED},
	{"failed", http.StatusInternalServerError, nil},
}

// NewError returns what a client is told of err, and with which status.
func NewError(err error) (*Error, int) {
	var kind Kind
	for _, kind = range Kinds {
		if errors.Is(err, kind.Is) {
			break
		}
	}
	return &Error{kind.Code, err.Error()}, kind.Status
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the error that the code stands for.
func (e *Error) Unwrap() error {
	for _, kind := range Kinds {
		if kind.Code == e.Code {
			return kind.Is
		}
	}
	return nil
}
