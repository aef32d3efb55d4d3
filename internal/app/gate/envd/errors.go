package envd

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"syscall"

	"connectrpc.com/connect"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

func gone(err error) bool {
	return errors.Is(err, sandbox.ErrNoSandbox) || errors.Is(err, sandbox.ErrStopped) || errors.Is(err, sandbox.ErrPaused) || errors.Is(err, wire.ErrClosed)
}

func invalidf(format string, args ...any) error {
	return api.Errorf(http.StatusBadRequest, format, args...)
}

// explain passes on a failure in the guest, which is the caller's own.
func explain(err error) error {
	if gone(err) {
		return errGone
	}
	if _, inGuest := errors.AsType[*wire.Failure](err); !inGuest {
		return err
	}
	status := http.StatusInternalServerError
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, sandbox.ErrNoProcess):
		status = http.StatusNotFound
	case errors.Is(err, fs.ErrExist):
		status = http.StatusConflict
	case errors.Is(err, fs.ErrPermission):
		status = http.StatusForbidden
	case errors.Is(err, syscall.ENOSPC):
		status = http.StatusInsufficientStorage
	case errors.Is(err, sandbox.ErrInvalidOption), errors.Is(err, sandbox.ErrRefused):
		status = http.StatusBadRequest
	}
	return api.Errorf(status, "%v", err)
}

var codes = map[int]connect.Code{
	http.StatusBadRequest:          connect.CodeInvalidArgument,
	http.StatusForbidden:           connect.CodePermissionDenied,
	http.StatusNotFound:            connect.CodeNotFound,
	http.StatusConflict:            connect.CodeAlreadyExists,
	http.StatusTooManyRequests:     connect.CodeResourceExhausted,
	http.StatusInsufficientStorage: connect.CodeResourceExhausted,
	http.StatusNotImplemented:      connect.CodeUnimplemented,
	http.StatusBadGateway:          connect.CodeUnavailable,
}

// rpcError is explain for Connect's protocol.
func rpcError(ctx context.Context, err error) error {
	if _, done := errors.AsType[*connect.Error](err); done || err == nil {
		return err
	}
	if ctx.Err() != nil {
		return ctx.Err() // which Connect has codes for
	}
	public := api.Public(ctx, explain(err))
	code, known := codes[public.Code]
	if !known {
		code = connect.CodeInternal
	}
	api.Note(ctx, "code", code.String())
	return connect.NewError(code, public)
}
