package httpx

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// SetRange asks for length bytes from offset, or for the rest if length is
// negative. One range per request: S3 answers several with the whole object.
func (r *Request) SetRange(offset, length int64) {
	switch {
	case length >= 0:
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
	case offset > 0:
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
}

// Succeeded reports whether resp answers its request, if only by saying that
// the range begins past the end.
func Succeeded(resp *http.Response) bool {
	return resp.StatusCode/100 == 2 ||
		resp.StatusCode == http.StatusRequestedRangeNotSatisfiable && resp.Request.Method == http.MethodGet
}

// RangeBody returns the object from offset on, whether or not the server
// honoured the range. It gives io.EOF only at the object's end.
func RangeBody(resp *http.Response, offset int64) (io.ReadCloser, error) {
	switch resp.StatusCode {
	case http.StatusRequestedRangeNotSatisfiable:
		Drain(resp)
		return http.NoBody, nil
	case http.StatusPartialContent:
		first, size, ok := ContentRange(resp)
		if !ok || first != offset {
			resp.Body.Close()
			return nil, backend.Temporary(fmt.Errorf("asked for bytes from %d, the server sent %.80q", offset, resp.Header.Get("Content-Range")))
		}
		return &part{ReadCloser: resp.Body, left: size - first}, nil
	}
	if _, err := io.CopyN(io.Discard, resp.Body, offset); err != nil && !errors.Is(err, io.EOF) {
		resp.Body.Close()
		return nil, err
	}
	return resp.Body, nil
}

// ContentRange returns where a partial response starts, and the size of the
// whole object, which is negative if the server does not know it.
func ContentRange(resp *http.Response) (first, size int64, ok bool) {
	value, ok := strings.CutPrefix(resp.Header.Get("Content-Range"), "bytes ")
	span, total, _ := strings.Cut(value, "/")
	start, _, _ := strings.Cut(span, "-")
	first, err := strconv.ParseInt(start, 10, 64)
	if total == "*" {
		return first, -1, ok && err == nil
	}
	size, sizeErr := strconv.ParseInt(total, 10, 64)
	return first, size, ok && err == nil && sizeErr == nil && first < size
}

// part is a partial response. A cache may send less than it was asked for.
type part struct {
	io.ReadCloser
	left int64 // of the object
}

func (p *part) Read(buf []byte) (int, error) {
	n, err := p.ReadCloser.Read(buf)
	if p.left -= int64(n); errors.Is(err, io.EOF) && p.left > 0 {
		err = backend.Temporary(errors.New("the server sent only part of the range"))
	}
	return n, err
}
