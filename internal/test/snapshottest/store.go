package snapshottest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Store is a snapshotfmt.Source and Sink in memory, which counts what passes.
// Its zero value is empty.
type Store struct {
	mu      sync.Mutex
	blobs   map[digest.Digest][]byte
	traffic Traffic
}

// Traffic is what a Store has been asked for.
type Traffic struct {
	Reads     int
	ReadBytes int64
	// PutBytes counts only blobs that were new.
	PutBytes int64
}

// ReadBlob wraps fs.ErrNotExist for a missing blob.
func (s *Store) ReadBlob(ctx context.Context, d digest.Digest, offset, length int64) (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	data, ok := s.blobs[d]
	if !ok {
		return nil, fmt.Errorf("blob %s: %w", d, fs.ErrNotExist)
	}
	data = data[min(offset, int64(len(data))):]
	if length >= 0 {
		data = data[:min(length, int64(len(data)))]
	}
	s.traffic.Reads++
	s.traffic.ReadBytes += int64(len(data))
	return io.NopCloser(bytes.NewReader(data)), ctx.Err()
}

// PutBlob checks the blob against desc.
func (s *Store) PutBlob(_ context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	body, err := open()
	if err != nil {
		return err
	}
	defer body.Close()
	data := make([]byte, desc.Size)
	if _, err := io.ReadFull(body, data); err != nil {
		return err
	}
	if len(data) == 0 || digest.FromBytes(data) != desc.Digest {
		return fmt.Errorf("blob %s is empty or does not match its digest", desc.Digest)
	}
	s.Set(desc.Digest, data)
	return nil
}

// Get returns a copy of a blob, or nil.
func (s *Store) Get(d digest.Digest) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return bytes.Clone(s.blobs[d])
}

// Set replaces a blob with any bytes, or removes it if data is nil.
func (s *Store) Set(d digest.Digest, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if data == nil {
		delete(s.blobs, d)
		return
	}
	if s.blobs == nil {
		s.blobs = make(map[digest.Digest][]byte)
	}
	if s.blobs[d] == nil {
		s.traffic.PutBytes += int64(len(data))
	}
	s.blobs[d] = data
}

// Traffic returns the counts since it was last called.
func (s *Store) Traffic() Traffic {
	s.mu.Lock()
	defer s.mu.Unlock()
	traffic := s.traffic
	s.traffic = Traffic{}
	return traffic
}
