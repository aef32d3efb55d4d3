package stepcache

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/registry/image"
)

// emptyTar is the digest of a tar with no entries: 1024 zero bytes.
const emptyTar = "sha256:5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef"

// Layer is a step's result: an OCI layer, compressed with zstd.
type Layer struct {
	// Keys are those under which it is found.
	Keys   []string      `json:"keys"`
	Digest digest.Digest `json:"digest"`
	DiffID digest.Digest `json:"diffID"`
	Size   int64         `json:"size"`

	path string
}

// Empty reports whether the step changed nothing.
func (l Layer) Empty() bool { return l.DiffID == emptyTar }

// Image returns the layer as part of an image. Reading it verifies it.
func (l Layer) Image() image.Layer { return image.FileLayer(l.path, l.descriptor(), l.DiffID) }

func (l Layer) descriptor() ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: l.Digest, Size: l.Size}
}

// WriteLayer compresses the tar that fill writes. No other build sees the
// result until it is given to Keep.
func (c *Cache) WriteLayer(fill func(io.Writer) error) (Layer, error) {
	file, err := os.OpenFile(c.TempPath(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return Layer{}, err
	}
	defer file.Close()
	stored, plain := digest.SHA256.Digester(), digest.SHA256.Digester()
	encoder, err := zstd.NewWriter(io.MultiWriter(file, stored.Hash()), zstd.WithEncoderLevel(zstd.SpeedFastest))
	if err != nil {
		return Layer{}, err
	}
	buffered := bufio.NewWriterSize(io.MultiWriter(encoder, plain.Hash()), 256<<10)
	if err := cmp.Or(fill(buffered), buffered.Flush(), encoder.Close()); err != nil {
		os.Remove(file.Name())
		return Layer{}, err
	}
	size, err := file.Seek(0, io.SeekCurrent)
	return Layer{Digest: stored.Digest(), DiffID: plain.Digest(), Size: size, path: file.Name()}, err
}

// Keep files a layer of this build under its keys, and marks it for Export.
func (c *Cache) Keep(l Layer) error {
	if err := atomicfile.Flush(l.path); err != nil {
		return err
	}
	// A rename, so that --no-cache mends a damaged copy.
	link := c.TempPath()
	defer os.Remove(link) // a rename onto the same file leaves both names
	if err := cmp.Or(os.Link(l.path, link), os.Rename(link, c.path(Layers, l.Digest.String()))); err != nil {
		return err
	}
	for _, key := range l.Keys {
		if err := c.WriteNote("layer "+key, l); err != nil {
			return err
		}
	}
	c.used = append(c.used, l)
	return nil
}

// FindLayer looks for key here, and then in the imported caches. An error says
// why one of those could not deliver.
func (c *Cache) FindLayer(ctx context.Context, key string) (l Layer, found bool, err error) {
	if c.ReadNote("layer "+key, &l) {
		if l.path, found = c.Find(Layers, l.Digest.String()); found {
			if info, err := os.Stat(l.path); err == nil && info.Size() == l.Size {
				return l, true, nil
			}
		}
	}
	for _, offer := range c.offered[key] {
		l, fetchErr := c.fetch(ctx, offer)
		if fetchErr == nil {
			return l, true, err
		}
		err = errors.Join(err, fetchErr)
	}
	return Layer{}, false, err
}
