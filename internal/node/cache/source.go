package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// source reads an entry's blobs from its store, and keeps the index, which a
// later version needs to find out what the host has.
type source struct {
	entry *entry
	store registry.Store // nil for an entry that is only reused
	// noMirrors is set once bytes have proved wrong.
	noMirrors atomic.Bool
	indexRead atomic.Int64
}

func (e *entry) open(ctx context.Context, store registry.Store) (*snapshotfmt.Template, *source, error) {
	s := &source{entry: e, store: store}
	t, err := snapshotfmt.Open(ctx, s, e.raw)
	return t, s, err
}

func (s *source) ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	for _, layer := range s.entry.manifest.Layers {
		if layer.Digest == d && layer.MediaType == snapshotfmt.MediaTypeIndex {
			index, err := s.index(ctx, d, layer.Size)
			return io.NopCloser(bytes.NewReader(index)), err
		}
	}
	return s.readStore(ctx, d, offset, length)
}

func (s *source) readStore(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	switch {
	case s.store == nil:
		return nil, fmt.Errorf("blob %s: %w", d, os.ErrNotExist)
	case s.noMirrors.Load():
		return s.store.Origin().ReadBlob(ctx, d, offset, length)
	}
	return s.store.ReadBlob(ctx, d, offset, length)
}

func (s *source) index(ctx context.Context, d digest.Digest, size int64) ([]byte, error) {
	path := s.entry.path(IndexFile)
	if data, err := os.ReadFile(path); err == nil && digest.FromBytes(data) == d {
		return data, nil
	}
	body, err := s.readStore(ctx, d, 0, -1)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, size))
	s.indexRead.Add(int64(len(data)))
	if err != nil || digest.FromBytes(data) != d {
		return data, err // the caller finds the mismatch, and names it
	}
	return data, atomicfile.WriteUnflushed(path, data)
}

// retryFromOrigin runs read again, without mirrors, if it meets wrong bytes: a mirror or
// the network may be at fault, and not the template.
func (s *source) retryFromOrigin(read func() error) error {
	err := read()
	for range 2 {
		if !errors.Is(err, snapshotfmt.ErrCorrupt) {
			break
		}
		s.noMirrors.Store(true)
		err = read()
	}
	return err
}
