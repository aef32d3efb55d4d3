// Package decompress recognises compressed data by its first bytes, and unpacks it.
package decompress

import (
	"bufio"
	"compress/bzip2"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
	"github.com/pierrec/lz4/v4"
)

// Format is a kind of compression.
type Format string

// The formats. LZ4 is the legacy framing, which kernels use.
const (
	None  Format = ""
	Gzip  Format = "gzip"
	Bzip2 Format = "bzip2"
	XZ    Format = "xz"
	Zstd  Format = "zstd"
	LZ4   Format = "lz4"
)

const (
	magicSize = 10
	// maxWindow bounds the memory that a header can ask for. It is what zstd itself
	// accepts without being asked for more, and twice what xz -9 uses.
	maxWindow = 128 << 20
)

// ErrWindow means that data needs more memory to unpack than it may have.
var ErrWindow = fmt.Errorf("its compression window size is over the limit of %d MiB: compress it again with a smaller one", maxWindow>>20)

// Detect returns the format of data, of which it needs only the start.
func Detect(data []byte) Format {
	magic := string(data[:min(len(data), magicSize)])
	at := func(offset int, want string) bool { return strings.HasPrefix(magic[min(offset, len(magic)):], want) }
	switch {
	case at(0, "\x1f\x8b\x08"):
		return Gzip
	case at(0, "BZh") && at(4, "1AY&SY"): // a tar's first name could begin with the letters
		return Bzip2
	case at(0, "\xfd7zXZ\x00"):
		return XZ
	case at(0, "\x28\xb5\x2f\xfd"), at(1, "\x2a\x4d\x18") && magic[0]&0xf0 == 0x50: // pzstd begins with a skippable frame
		return Zstd
	case at(0, "\x02\x21\x4c\x18"):
		return LZ4
	}
	return None
}

// Peek is Detect for a stream, which it does not advance.
func Peek(r *bufio.Reader) Format {
	head, _ := r.Peek(magicSize) // a short stream is plain, and a read error comes again
	return Detect(head)
}

// Reader returns the content of r, which may be plain. It starts no goroutine,
// so it needs no closing.
func Reader(r io.Reader) (io.Reader, error) {
	buffered := bufio.NewReaderSize(r, 64<<10)
	switch Peek(buffered) {
	case Gzip:
		return gzip.NewReader(buffered)
	case Bzip2:
		return bzip2.NewReader(buffered), nil
	case XZ:
		return windowed(xz.NewReader(buffered, maxWindow))
	case Zstd:
		return windowed(zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow)))
	case LZ4:
		return lz4.NewReader(buffered), nil
	}
	return buffered, nil
}

// windowed gives ErrWindow for each library's own refusal, which any block may cause.
func windowed(r io.Reader, err error) (io.Reader, error) { return windowReader{r}, windowError(err) }

type windowReader struct{ io.Reader }

func (r windowReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	return n, windowError(err)
}

func windowError(err error) error {
	if errors.Is(err, xz.ErrMemlimit) || errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return ErrWindow
	}
	return err
}
