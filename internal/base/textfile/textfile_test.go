package textfile_test

import (
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

func TestNormalize(t *testing.T) {
	for name, saved := range map[string]string{
		"plain":    "é\nb\n",
		"crlf bom": "\ufeffé\r\nb\r\n",
		"cr":       "é\rb\r",
		"utf-16le": "\xff\xfe\xe9\x00\r\x00\n\x00b\x00\n\x00",
		"utf-16be": "\xfe\xff\x00\xe9\x00\n\x00b\x00\n",
	} {
		if got := string(textfile.Normalize([]byte(saved))); got != "é\nb\n" {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
