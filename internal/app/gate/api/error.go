package api

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// Error is a failure as E2B's SDKs read it. Code is the HTTP status.
type Error struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	// Retry lets an SDK repeat the request, as it would any 429 or 502 to 504.
	Retry bool `json:"-"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an Error. The caller of the API reads its message.
func Errorf(status int, format string, args ...any) error {
	return &Error{Code: status, Message: fmt.Sprintf(format, args...)}
}

// NotServed is the answer to a part of E2B's API that the gateway lacks.
func NotServed(what string) error {
	return Errorf(http.StatusNotImplemented, "sbxgate does not serve %s: docs/gateway.md lists what it does", what)
}

// statusGone is logged for a caller that left before the answer.
const statusGone = 499

// Public returns what a caller may learn of err. A fault of the host's may name
// the operator's paths and stores, so its text goes only to the audit log.
func Public(ctx context.Context, err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	if e, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return &Error{Code: http.StatusRequestEntityTooLarge, Message: fmt.Sprintf("the request's body is over the limit of %d bytes", e.Limit)}
	}
	status := errkind.Named(err).Status
	switch {
	case errors.Is(err, tenant.ErrLimit):
		status = http.StatusTooManyRequests
	case errors.Is(err, errkind.ErrNoRoom):
		callOf(ctx).note("error", err.Error())
		short := ""
		if e, ok := errors.AsType[*errkind.NoRoom](err); ok {
			short = " (" + e.Resource + ")"
		}
		return &Error{http.StatusTooManyRequests, "the gateway has no room for another sandbox" + short + ": try again later, or kill or pause one", true}
	case errors.Is(err, errors.ErrUnsupported):
		status = http.StatusNotImplemented
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &Error{Code: http.StatusRequestTimeout, Message: "the request's body stopped arriving"}
	case errors.Is(err, context.Canceled):
		return &Error{Code: statusGone, Message: "the request was cancelled"}
	case errors.Is(err, errkind.ErrStopped):
		return &Error{Code: http.StatusNotFound, Message: "the sandbox was not found: it has ended"}
	case errors.Is(err, errkind.ErrPaused):
		return &Error{Code: http.StatusConflict, Message: "the sandbox is paused: connect to it first"}
	case errors.Is(err, errkind.ErrRefused):
		status = http.StatusBadRequest
	case !isAny(err, errkind.ErrInvalid, errkind.ErrNoSandbox, errkind.ErrNoProcess, errkind.ErrConflict, errkind.ErrNotFound):
		call := callOf(ctx)
		call.note("error", err.Error())
		if status != http.StatusServiceUnavailable && status != http.StatusInsufficientStorage {
			status = http.StatusInternalServerError
		}
		return &Error{status, "the gateway failed: its audit log has the reason, under request " + call.id, status == http.StatusServiceUnavailable}
	}
	return &Error{Code: status, Message: err.Error()}
}

func isAny(err error, kinds ...error) bool {
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}

// Fail answers a request with err.
func Fail(w http.ResponseWriter, r *http.Request, err error) {
	e := Public(r.Context(), err)
	if e.Retry {
		w.Header().Set("Retry-After", "1")
	} else {
		w.Header().Set("Should-Retry", "false")
	}
	_ = Reply(w, e.Code, e) // the caller has gone
}
