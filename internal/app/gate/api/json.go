package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/jsonlimit"
	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

const (
	// MaxBody is the most bytes of a request that is JSON.
	MaxBody = 1 << 20
	// BodyTimeout is how long such a request may take to arrive.
	BodyTimeout = 30 * time.Second
)

// Decode reads a request's JSON into v. An empty body leaves v as it is, and unknown
// fields are skipped, since each release of an SDK adds some.
func Decode(w http.ResponseWriter, r *http.Request, v any) error {
	if r.ContentLength > MaxBody {
		return &http.MaxBytesError{Limit: MaxBody}
	}
	defer ReadWithin(w, BodyTimeout)()
	return DecodeFrom(http.MaxBytesReader(w, r.Body, MaxBody), v)
}

// DecodeFrom is Decode for a body that is bounded already.
func DecodeFrom(body io.Reader, v any) error {
	data, err := io.ReadAll(textfile.NewReader(body))
	if err != nil {
		return BodyError(err)
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return nil
	}
	return Unmarshal(data, v)
}

// Unmarshal decodes a stranger's JSON.
func Unmarshal(data []byte, v any) error {
	err := jsonlimit.Check(data)
	if err == nil {
		err = json.Unmarshal(data, v)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Errorf(http.StatusBadRequest, "the request's field %.100q cannot be a %.100s", wrong.Field, wrong.Value)
	} else if err != nil {
		return Errorf(http.StatusBadRequest, "the request is not valid JSON: %.200v", err)
	}
	return nil
}

// Reply answers with v as JSON, or with no body if v is nil.
func Reply(w http.ResponseWriter, status int, v any) error {
	if v == nil {
		w.WriteHeader(status)
		return nil
	}
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, err = w.Write(data)
	return err
}
