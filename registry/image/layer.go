package image

import (
	"bufio"
	"bytes"
	_ "crypto/sha256" // the digest package uses only the algorithms that are linked in
	_ "crypto/sha512"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
)

// Layer is one of an image's tar archives. It is a rootfs.Layer.
type Layer struct {
	Digest    digest.Digest // of the stored bytes, which Open verifies
	DiffID    digest.Digest // of the uncompressed archive, as the image claims it
	Size      int64
	MediaType string // in OCI's spelling

	open    func() (io.ReadCloser, error)
	corrupt func() // if set, told that the bytes were wrong
}

// Open reads the layer as it is stored. If its size or digest is wrong, the
// read ends with ErrCorrupt in place of io.EOF.
func (l Layer) Open() (io.ReadCloser, error) {
	if err := l.Digest.Validate(); err != nil {
		return nil, fmt.Errorf("digest %.100q: %w", l.Digest, err)
	}
	if l.open == nil {
		return nil, fmt.Errorf("blob %s has no source", l.Digest)
	}
	r, err := l.open()
	if err != nil {
		return nil, fmt.Errorf("opening blob %s: %w", l.Digest, err)
	}
	return &verifier{ReadCloser: r, blob: l, hash: l.Digest.Verifier()}, nil
}

// FileLayer is the layer in the file at path, whose description is already known.
func FileLayer(path string, desc ocispec.Descriptor, diffID digest.Digest) Layer {
	l := describedBlob(desc, func() (io.ReadCloser, error) { return os.Open(path) })
	l.DiffID = diffID
	return l
}

// sniff returns the media type of the tar archive in r.
func sniff(r *bufio.Reader) string {
	switch decompress.Peek(r) {
	case decompress.Gzip:
		return ocispec.MediaTypeImageLayerGzip
	case decompress.Zstd:
		return ocispec.MediaTypeImageLayerZstd
	}
	return ocispec.MediaTypeImageLayer
}

func describedBlob(desc ocispec.Descriptor, open func() (io.ReadCloser, error)) Layer {
	return Layer{Digest: desc.Digest, Size: desc.Size, MediaType: desc.MediaType, open: open}
}

func memoryBlob(mediaType string, data []byte) Layer {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	return describedBlob(desc, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil })
}

func (l Layer) descriptor() ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: l.MediaType, Digest: l.Digest, Size: l.Size}
}

func (l Layer) copyTo(w io.Writer) error {
	r, err := l.Open()
	if err != nil {
		return err
	}
	defer r.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{w}, r, make([]byte, 256<<10))
	return err
}

type verifier struct {
	io.ReadCloser
	blob Layer
	hash digest.Verifier
	read int64
}

func (v *verifier) Read(p []byte) (int, error) {
	n, err := v.ReadCloser.Read(p)
	_, _ = v.hash.Write(p[:n])
	v.read += int64(n)
	var fault string
	switch ended := errors.Is(err, io.EOF); {
	case v.read > v.blob.Size || ended && v.read < v.blob.Size:
		fault = fmt.Sprintf("it is not the %d bytes long that the image says", v.blob.Size)
	case ended && !v.hash.Verified():
		fault = "its bytes have another digest"
	default:
		return n, err
	}
	if v.blob.corrupt != nil {
		v.blob.corrupt()
	}
	return 0, fmt.Errorf("blob %s is %w: %s", v.blob.Digest, ErrCorrupt, fault)
}
