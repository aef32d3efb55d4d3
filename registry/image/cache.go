package image

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
)

const (
	downloadAttempts = 3
	keepUnused       = 30 * 24 * time.Hour
)

// blobCache is a directory of blobs named by digest, or "" for no cache.
type blobCache string

func (c blobCache) path(d digest.Digest) string { return filepath.Join(string(c), blobPath(d)) }

// stat also marks the blob as used.
func (c blobCache) stat(d digest.Digest) (ocispec.Descriptor, bool) {
	if c == "" || d.Validate() != nil {
		return ocispec.Descriptor{}, false
	}
	info, err := os.Stat(c.path(d))
	if err != nil {
		return ocispec.Descriptor{}, false
	}
	_ = os.Chtimes(c.path(d), time.Time{}, time.Now()) // a read-only cache still serves
	return ocispec.Descriptor{Digest: d, Size: info.Size()}, true
}

// through returns blob, read by way of the cache.
func (c blobCache) through(blob Layer) Layer {
	if c == "" {
		return blob
	}
	cached := blob
	cached.open = func() (io.ReadCloser, error) {
		if err := c.fetch(blob); err != nil {
			return nil, err
		}
		return os.Open(c.path(blob.Digest))
	}
	// So that the next try downloads it again.
	cached.corrupt = func() { os.Remove(c.path(blob.Digest)) }
	return cached
}

// fetch tries again for bytes that were spoiled on the way. The store has
// already retried every other fault.
func (c blobCache) fetch(blob Layer) (err error) {
	for range downloadAttempts {
		if err = c.put(blob); !errors.Is(err, ErrCorrupt) {
			break
		}
	}
	return err
}

func (c blobCache) put(blob Layer) error {
	if have, ok := c.stat(blob.Digest); ok && have.Size == blob.Size {
		return nil
	}
	if err := blob.Digest.Validate(); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(c.path(blob.Digest)), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(c.path(blob.Digest), func(f *os.File) error { return blob.copyTo(f) })
}

// collect removes the blobs that nothing has used for a long time, but for those wanted now.
func (c blobCache) collect(wanted []ocispec.Descriptor) {
	for _, desc := range wanted {
		c.stat(desc.Digest)
	}
	dir := filepath.Join(string(c), ocispec.ImageBlobsDir, digest.Canonical.String())
	entries, _ := os.ReadDir(dir) // tidying is never worth a failed build
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > keepUnused {
			os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}
