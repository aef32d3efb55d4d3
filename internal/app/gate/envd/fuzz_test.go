package envd

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
)

// FuzzUpload checks that whatever is wrong with an upload is called the caller's mistake.
func FuzzUpload(f *testing.F) {
	const form = "--b\r\nContent-Disposition: form-data; name=file; filename=\"a/b\"\r\n\r\ntext\r\n--b--\r\n"
	f.Add("multipart/form-data; boundary=b", "", "", []byte(form))
	f.Add("multipart/form-data; boundary=b", "", "", []byte(form[:70]))
	f.Add("application/octet-stream", "GZIP", "a", []byte("\x1f\x8b"))
	f.Fuzz(func(t *testing.T, kind, encoding, name string, body []byte) {
		err := eachFile(http.Header{"Content-Type": {kind}, "Content-Encoding": {encoding}}, bytes.NewReader(body), name, func(name string, content io.Reader) error {
			if name == "" {
				t.Error("a file has no name")
			}
			_, err := io.Copy(io.Discard, io.LimitReader(requestReader{content}, 1<<20))
			return err
		})
		if e, ok := errors.AsType[*api.Error](err); err != nil && (!ok || e.Code/100 != 4) {
			t.Errorf("got %v", err)
		}
	})
}
