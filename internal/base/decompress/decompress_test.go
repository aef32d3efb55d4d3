package decompress_test

import (
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
)

// rawFrame is a zstd frame of "text" whose window is 1<<bits bytes.
func rawFrame(bits byte) string {
	return "\x28\xb5\x2f\xfd\x00" + string([]byte{(bits - 10) << 3}) + "\x21\x00\x00text"
}

func read(data string) (string, error) {
	r, err := decompress.Reader(bytes.NewBufferString(data))
	if err != nil {
		return "", err
	}
	content, err := io.ReadAll(r)
	return string(content), err
}

func TestReader(t *testing.T) {
	for name, c := range map[string]struct{ data, want string }{
		"empty":                        {"", ""},
		"short":                        {"\x1f", "\x1f"},
		"text that begins as bzip2":    {"BZh9 is a file's name", "BZh9 is a file's name"},
		"zstd with the largest window": {rawFrame(27), "text"},
		"zstd after a skippable frame": {"\x50\x2a\x4d\x18\x01\x00\x00\x00x" + rawFrame(10), "text"},
	} {
		if got, err := read(c.data); got != c.want || err != nil {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
	if _, err := read(rawFrame(28)); !errors.Is(err, zstd.ErrWindowSizeExceeded) {
		t.Errorf("a window of 256 MiB: %v", err)
	}
}
