// Package dirstore keeps a repository in a directory, as an OCI image layout.
package dirstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Store is a layout. Nothing is created until the first write.
type Store struct {
	dir string

	mu     sync.Mutex
	leases map[string]*os.File // open and locked, for as long as they are held
}

var (
	_ backend.Backend   = (*Store)(nil)
	_ backend.Sweepable = (*Store)(nil)
)

// New returns the store in dir.
func New(dir string) *Store { return &Store{dir: dir, leases: map[string]*os.File{}} }

func (s *Store) blobDir() string { return filepath.Join(s.dir, ocispec.ImageBlobsDir, "sha256") }

func (s *Store) blobPath(d digest.Digest) string { return filepath.Join(s.blobDir(), d.Encoded()) }

// OpenBlob implements backend.Backend.
func (s *Store) OpenBlob(_ context.Context, d digest.Digest, offset, _ int64) (io.ReadCloser, error) {
	f, err := os.Open(s.blobPath(d))
	if err != nil {
		return nil, classify(err)
	}
	if _, err := f.Seek(offset, io.SeekStart); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// StatBlob implements backend.Backend.
func (s *Store) StatBlob(_ context.Context, d digest.Digest) (int64, error) {
	info, err := os.Stat(s.blobPath(d))
	if err != nil {
		return 0, classify(err)
	}
	return info.Size(), nil
}

// PutBlob implements backend.Backend.
func (s *Store) PutBlob(_ context.Context, desc ocispec.Descriptor, open backend.Opener) error {
	r, err := open()
	if err != nil {
		return err
	}
	defer r.Close()
	return s.write(s.blobPath(desc.Digest), r)
}

// LinkBlob makes a hard link, where both stores are on one filesystem.
func (s *Store) LinkBlob(ctx context.Context, desc ocispec.Descriptor, from backend.Backend) bool {
	source, ok := from.(*Store)
	if !ok {
		return false
	}
	if size, err := source.StatBlob(ctx, desc.Digest); err != nil || size != desc.Size {
		return false
	}
	return os.MkdirAll(s.blobDir(), 0o777) == nil &&
		os.Link(source.blobPath(desc.Digest), s.blobPath(desc.Digest)) == nil &&
		syncDir(s.blobDir()) == nil
}

// ReadManifest implements backend.Backend.
func (s *Store) ReadManifest(_ context.Context, tagOrDigest string) (backend.Manifest, error) {
	d, ok := backend.AsDigest(tagOrDigest)
	if !ok {
		index, err := s.readIndex()
		if err != nil {
			return backend.Manifest{}, err
		}
		if d = find(index, tagOrDigest); d == "" {
			return backend.Manifest{}, backend.ErrNotFound
		}
	}
	f, err := os.Open(s.blobPath(d))
	if err != nil {
		return backend.Manifest{}, classify(err)
	}
	defer f.Close()
	return backend.ReadManifest(f, d)
}

// PutManifest implements backend.Backend.
func (s *Store) PutManifest(_ context.Context, m backend.Manifest) error {
	return s.write(s.blobPath(m.Digest), bytes.NewReader(m.Data))
}

// Blobs implements backend.Sweepable. It also clears away what killed writers left.
func (s *Store) Blobs(context.Context) ([]backend.Blob, error) {
	s.removeAbandoned()
	var blobs []backend.Blob
	for _, dir := range []string{s.blobDir(), s.borrowedDir()} {
		entries, err := readDir(dir)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			d := digest.NewDigestFromEncoded(digest.SHA256, entry.Name())
			if info, err := entry.Info(); err == nil && backend.CheckDigest(d) == nil {
				blobs = append(blobs, backend.Blob{Digest: d, Size: info.Size(), Age: time.Since(info.ModTime())})
			}
		}
	}
	return blobs, nil
}

// DeleteBlob implements backend.Sweepable.
func (s *Store) DeleteBlob(_ context.Context, d digest.Digest) error {
	return errors.Join(remove(s.blobPath(d)), remove(s.borrowedPath(d)))
}

func (s *Store) borrowedDir() string { return filepath.Join(s.dir, "borrowed") }

func (s *Store) borrowedPath(d digest.Digest) string {
	return filepath.Join(s.borrowedDir(), d.Encoded())
}

// Borrow notes that a blob which is not here lives in the repository lender.
func (s *Store) Borrow(d digest.Digest, lender string) error {
	return s.write(s.borrowedPath(d), bytes.NewReader([]byte(lender)))
}

// Lender returns what Borrow noted, or nothing.
func (s *Store) Lender(d digest.Digest) string {
	lender, _ := os.ReadFile(s.borrowedPath(d))
	return string(lender)
}

// Siblings implements backend.Backend.
func (s *Store) Siblings(context.Context) ([]string, error) { return Names(filepath.Dir(s.dir)) }

// Names lists the layouts in root.
func Names(root string) ([]string, error) {
	entries, err := readDir(root)
	var names []string
	for _, entry := range entries {
		if _, err := os.Stat(filepath.Join(root, entry.Name(), ocispec.ImageIndexFile)); err == nil {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

func classify(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return backend.ErrNotFound
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: %w", backend.ErrDenied, err)
	}
	return err
}
