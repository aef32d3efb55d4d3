package httpx

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"unicode"
)

// Whatever a server answers, a range begins where it was asked to, and an error is safe to print.
func FuzzResponse(f *testing.F) {
	f.Add(http.StatusPartialContent, "bytes 2-5/6", uint8(2))
	f.Add(http.StatusPartialContent, "bytes 3-5/*", uint8(2))
	f.Add(http.StatusOK, "", uint8(3))
	f.Add(http.StatusTooManyRequests, "Wed, 21 Oct 2015 07:28:00 GMT\x1b[2J", uint8(0))
	f.Fuzz(func(t *testing.T, status int, header string, offset uint8) {
		const object = "abcdef"
		resp := &http.Response{
			StatusCode: status, Request: &http.Request{Method: http.MethodGet},
			Header: http.Header{"Content-Range": {header}, "Retry-After": {header}, "Date": {header}},
		}
		if !Succeeded(resp) {
			if text := Refusal(resp, header, header).Error(); strings.ContainsFunc(text, unicode.IsControl) {
				t.Errorf("the error is %q", text)
			}
			return
		}
		sent := object
		if first, _, ok := ContentRange(resp); status == http.StatusPartialContent && ok {
			sent = object[min(max(first, 0), int64(len(object))):]
		}
		resp.Body = io.NopCloser(strings.NewReader(sent))
		if body, err := RangeBody(resp, int64(offset)); err == nil {
			if got, _ := io.ReadAll(body); !strings.HasPrefix(object[min(int(offset), len(object)):], string(got)) {
				t.Errorf("from byte %d it gave %q", offset, got)
			}
		}
	})
}
