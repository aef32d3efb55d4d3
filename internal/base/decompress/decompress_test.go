package decompress_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"testing"

	"github.com/ulikunitz/xz"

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
}

// xzStream is an xz stream of "text" that declares a dictionary of 1<<bits bytes.
func xzStream(t *testing.T, bits byte) string {
	var stream bytes.Buffer
	w, err := xz.WriterConfig{DictCap: 1 << 12}.NewWriter(&stream)
	if err == nil {
		_, err = io.WriteString(w, "text")
	}
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	blockHeader := stream.Bytes()[12:24]
	blockHeader[4] = (bits - 12) * 2
	binary.LittleEndian.PutUint32(blockHeader[8:], crc32.ChecksumIEEE(blockHeader[:8]))
	return stream.String()
}

func TestAHugeWindowIsRefused(t *testing.T) {
	if got, err := read(xzStream(t, 26) + xzStream(t, 12)); got != "texttext" || err != nil {
		t.Errorf("the dictionary of xz -9: got %q, %v", got, err)
	}
	for name, data := range map[string]string{
		"xz":                    xzStream(t, 31),
		"a later xz stream":     xzStream(t, 12) + xzStream(t, 28),
		"zstd":                  rawFrame(28),
		"a later zstd frame":    rawFrame(10) + rawFrame(31),
		"a single zstd segment": "\x28\xb5\x2f\xfd\xa0\x00\x00\x00\x80\x21\x00\x00text",
	} {
		if _, err := read(data); !errors.Is(err, decompress.ErrWindow) {
			t.Errorf("%s: %v", name, err)
		}
	}
}
