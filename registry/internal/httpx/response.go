package httpx

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

const (
	maxErrorBody = 64 << 10
	// MaxListing bounds one page of a listing.
	MaxListing = 32 << 20
)

// Drain closes a response, keeping its connection if little is left to read,
// and returns that little.
func Drain(resp *http.Response) []byte {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBody))
	return body
}

// StatusError is a server's refusal.
type StatusError struct {
	Status  int
	Code    string // the protocol's own
	Message string
}

func (e *StatusError) Error() string {
	text := strings.TrimSpace(fmt.Sprintf("HTTP %d %s %s", e.Status, e.Code, e.Message))
	// The server's words go to a terminal.
	printable := strings.FieldsFunc(text, func(c rune) bool { return c == ' ' || !unicode.IsPrint(c) })
	return fmt.Sprintf("%.600s", strings.Join(printable, " "))
}

// Refusal returns the error for a response's status.
func Refusal(resp *http.Response, code, message string) error {
	err := &StatusError{Status: resp.StatusCode, Code: code, Message: message}
	if code == "" && message == "" {
		err.Message = http.StatusText(resp.StatusCode)
	}
	switch status := resp.StatusCode; {
	case status == http.StatusNotFound:
		return backend.ErrNotFound
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return fmt.Errorf("%w: %w", backend.ErrDenied, err)
	case status == http.StatusRequestTimeout || status == http.StatusTooManyRequests ||
		status >= 500 && status != http.StatusNotImplemented && status != http.StatusInsufficientStorage:
		return &backend.TemporaryError{Err: err, RetryAfter: retryAfter(resp)}
	}
	return err
}

// Status returns the HTTP status that err holds, or 0.
func Status(err error) int {
	if refusal, ok := errors.AsType[*StatusError](err); ok {
		return refusal.Status
	}
	return 0
}

func retryAfter(resp *http.Response) time.Duration {
	value := resp.Header.Get("Retry-After")
	if at, err := http.ParseTime(value); err == nil {
		return at.Sub(Now(resp))
	}
	seconds, _ := strconv.ParseUint(value, 10, 16)
	return time.Duration(seconds) * time.Second
}

// Now is the time by the server's clock.
func Now(resp *http.Response) time.Time {
	if now, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
		return now
	}
	return time.Now()
}

// ErrGarbled means that an answer is not the listing that was asked for.
var ErrGarbled = errors.New("the server's listing is garbled")

// Decode reads a listing into v, and closes the response.
func Decode(resp *http.Response, unmarshal func([]byte, any) error, v any) error {
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, MaxListing))
	if err != nil {
		return err
	}
	if err := unmarshal(data, v); err != nil {
		return backend.Temporary(fmt.Errorf("%w: %s", ErrGarbled, err.Error()))
	}
	return nil
}
