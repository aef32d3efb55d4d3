// Package textfile reads text as editors on any system save it.
package textfile

import (
	"bytes"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the file's text, cleaned by Normalize.
func Read(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Normalize(data), nil
}

// Normalize returns data as UTF-8 with no byte order mark and LF line ends.
func Normalize(data []byte) []byte {
	data, _ = io.ReadAll(NewReader(bytes.NewReader(data))) // what cannot be decoded is replaced
	if !bytes.Contains(data, []byte("\n")) {
		return bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
	}
	return bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
}

// NewReader decodes r as its byte order mark says. Without one it changes nothing.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Head returns the first n bytes of a file as they are, or all of a shorter one.
func Head(path string, n int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, n))
}
