package snapshotfmt

import (
	"context"
	"fmt"
	"slices"
	"sync"
)

// Template reads a stored template, and verifies all that it reads against the
// manifest. It is safe for concurrent use.
type Template struct {
	Manifest *Manifest
	Config   *Config

	source Source
	mu     sync.Mutex
	ix     *index
}

// Open returns the template that manifest describes. It reads nothing yet: the
// index is read when first needed, and pages after that.
func Open(_ context.Context, source Source, manifest []byte) (*Template, error) {
	m, err := ParseManifest(manifest)
	if err != nil {
		return nil, err
	}
	return &Template{Manifest: m, Config: m.Template, source: source}, nil
}

func (t *Template) index(ctx context.Context) (*index, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ix != nil {
		return t.ix, nil
	}
	data, err := readBlob(ctx, t.source, "index", t.Manifest.index)
	if err != nil {
		return nil, err
	}
	if data, err = decompressIndex(data); err == nil {
		t.ix, err = decodeIndex(data, t.Manifest)
	}
	if err != nil {
		return nil, fmt.Errorf("reading index %s: %w", t.Manifest.index.Digest, err)
	}
	return t.ix, nil
}

// Hot returns the hot set that the template was packed with.
func (t *Template) Hot(ctx context.Context) (HotSet, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	return slices.Clone(ix.hot), nil
}
