package dirstore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Tags implements backend.Backend.
func (s *Store) Tags(context.Context) ([]string, error) {
	index, err := s.readIndex()
	if err != nil {
		return nil, err
	}
	var tags []string
	for _, desc := range index.Manifests {
		if tag := tagOf(desc); tag != "" {
			tags = append(tags, tag)
		}
	}
	return tags, nil
}

// AllTags implements backend.TagTable.
func (s *Store) AllTags(context.Context) (map[string]digest.Digest, error) {
	listed, err := s.Listed()
	tags := map[string]digest.Digest{}
	for _, desc := range listed {
		tags[tagOf(desc)] = desc.Digest
	}
	return tags, err
}

// SwapsAtomically implements backend.Swapper.
func (s *Store) SwapsAtomically() bool { return true }

// Listed returns every manifest in index.json. Other tools add some there
// with no tag, or with a name that is not one.
func (s *Store) Listed() ([]ocispec.Descriptor, error) {
	index, err := s.readIndex()
	if err != nil {
		return nil, err
	}
	return index.Manifests, nil
}

// SetTag implements backend.Backend.
func (s *Store) SetTag(ctx context.Context, tag string, m backend.Manifest, expect backend.Expect) error {
	return s.updateIndex(ctx, func(index *ocispec.Index) error {
		if err := expect.Check(tag, find(index, tag), m.Digest); err != nil {
			return err
		}
		desc := m.Descriptor()
		desc.Annotations = map[string]string{ocispec.AnnotationRefName: tag}
		index.Manifests = append(slices.DeleteFunc(index.Manifests, func(old ocispec.Descriptor) bool { return tagOf(old) == tag }), desc)
		return nil
	})
}

// DeleteTag implements backend.Backend.
func (s *Store) DeleteTag(ctx context.Context, tag string) error {
	return s.DeleteTags(ctx, []string{tag})
}

// DeleteTags implements backend.TagTable.
func (s *Store) DeleteTags(ctx context.Context, tags []string) error {
	doomed := map[string]bool{}
	for _, tag := range tags {
		doomed[tag] = true
	}
	return s.usingReserve(func() error {
		return s.updateIndex(ctx, func(index *ocispec.Index) error {
			index.Manifests = slices.DeleteFunc(index.Manifests, func(desc ocispec.Descriptor) bool { return doomed[tagOf(desc)] })
			return nil
		})
	})
}

func (s *Store) indexPath() string { return filepath.Join(s.dir, ocispec.ImageIndexFile) }

func (s *Store) readIndex() (*ocispec.Index, error) {
	index := &ocispec.Index{MediaType: ocispec.MediaTypeImageIndex, Manifests: []ocispec.Descriptor{}}
	index.SchemaVersion = 2
	data, err := os.ReadFile(s.indexPath())
	if errors.Is(err, fs.ErrNotExist) {
		return index, nil
	}
	if err != nil {
		return nil, classify(err)
	}
	err = json.Unmarshal(data, index)
	for _, desc := range index.Manifests {
		err = errors.Join(err, backend.CheckDigest(desc.Digest))
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", snapshotfmt.ErrCorrupt, s.indexPath(), err)
	}
	return index, nil
}

func (s *Store) updateIndex(ctx context.Context, change func(*ocispec.Index) error) error {
	return s.locked(ctx, func() error {
		s.removeAbandoned()
		index, err := s.readIndex()
		if err != nil {
			return err
		}
		if err := change(index); err != nil {
			return err
		}
		data, err := json.Marshal(index)
		if err != nil {
			return err
		}
		marker := filepath.Join(s.dir, ocispec.ImageLayoutFile)
		if _, err := os.Stat(marker); err != nil {
			if err := s.write(marker, strings.NewReader(`{"imageLayoutVersion":"1.0.0"}`)); err != nil {
				return err
			}
		}
		if err := s.write(s.indexPath(), bytes.NewReader(data)); err != nil {
			return err
		}
		if len(index.Manifests) == 0 {
			return remove(s.reservePath())
		}
		s.keepReserve()
		return nil
	})
}

func tagOf(desc ocispec.Descriptor) string { return desc.Annotations[ocispec.AnnotationRefName] }

func find(index *ocispec.Index, tag string) digest.Digest {
	for _, desc := range slices.Backward(index.Manifests) {
		if tagOf(desc) == tag {
			return desc.Digest
		}
	}
	return ""
}
