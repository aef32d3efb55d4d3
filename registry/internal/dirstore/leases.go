package dirstore

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// A lease here is a file that its holder keeps locked. It needs no clock: it
// is as good as new while the holder lives, and ends with it.

func (s *Store) leaseDir() string { return filepath.Join(s.dir, "leases") }

// PutLease implements backend.Sweepable.
func (s *Store) PutLease(ctx context.Context, id string, data []byte) error {
	write := func() error {
		f, err := s.writeLocked(filepath.Join(s.leaseDir(), id), bytes.NewReader(data))
		if err == nil {
			s.hold(id, f)
		}
		return err
	}
	return s.locked(ctx, func() error {
		if strings.HasPrefix(id, backend.PruneLease) {
			return s.usingReserve(write)
		}
		return write()
	})
}

// DeleteLease implements backend.Sweepable.
func (s *Store) DeleteLease(_ context.Context, id string) error {
	err := remove(filepath.Join(s.leaseDir(), id))
	s.hold(id, nil)
	if strings.HasPrefix(id, backend.PruneLease) {
		if index, err := s.readIndex(); err == nil && len(index.Manifests) > 0 {
			s.keepReserve()
		}
	}
	return err
}

// Leases implements backend.Sweepable.
func (s *Store) Leases(ctx context.Context, prefix string) ([]backend.Lease, error) {
	if entries, err := readDir(s.leaseDir()); len(entries) == 0 {
		return nil, err
	}
	var leases []backend.Lease
	err := s.locked(ctx, func() error {
		entries, err := readDir(s.leaseDir())
		for _, entry := range entries {
			path := filepath.Join(s.leaseDir(), entry.Name())
			if removeIfUnlocked(path) || !strings.HasPrefix(entry.Name(), prefix) {
				continue
			}
			switch data, err := os.ReadFile(path); {
			case err == nil:
				leases = append(leases, backend.Lease{ID: entry.Name(), Data: data})
			case !errors.Is(err, os.ErrNotExist):
				return classify(err)
			}
		}
		return err
	})
	return leases, err
}

// hold swaps the file that stands for lease id.
func (s *Store) hold(id string, f *os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.leases[id]; old != nil {
		old.Close()
	}
	delete(s.leases, id)
	if f != nil {
		s.leases[id] = f
	}
}
