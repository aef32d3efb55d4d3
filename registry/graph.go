package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// These bound what one tag may lead to, through any indexes.
const (
	maxGraphManifests = 1024
	maxGraphBytes     = 32 << 20
)

// manifestBytes counts the manifests under one tag, which are all held at once.
type manifestBytes int

func (n *manifestBytes) add(m backend.Manifest) error {
	if *n += manifestBytes(len(m.Data)); *n > maxGraphBytes {
		return fmt.Errorf("%w: the manifests under one tag come to more than %d MiB", snapshotfmt.ErrLimit, maxGraphBytes>>20)
	}
	return nil
}

// links is what a manifest or an index of any kind refers to.
type links struct {
	Config    *ocispec.Descriptor  `json:"config"`
	Layers    []ocispec.Descriptor `json:"layers"`
	Manifests []ocispec.Descriptor `json:"manifests"`
}

func linksOf(m backend.Manifest) (links, error) {
	var l links
	err := json.Unmarshal(m.Data, &l)
	for _, desc := range slices.Concat(l.blobs(), l.Manifests) {
		if err == nil {
			err = backend.CheckDigest(desc.Digest)
		}
	}
	if err != nil {
		return links{}, fmt.Errorf("%w: manifest %s: %w", snapshotfmt.ErrCorrupt, m.Digest, err)
	}
	return l, nil
}

func (l links) blobs() []ocispec.Descriptor {
	if l.Config == nil {
		return l.Layers
	}
	return append([]ocispec.Descriptor{*l.Config}, l.Layers...)
}

// graph is some manifests with all that they need, each thing once.
type graph struct {
	manifests []backend.Manifest // an index comes after its members
	blobs     []ocispec.Descriptor
	digests   digestSet
	read      manifestBytes
}

// add adds m, reading from r the members of an index that it does not embed.
func (g *graph) add(ctx context.Context, r *repository, m backend.Manifest) error {
	if g.digests == nil {
		g.digests = digestSet{}
	}
	if !g.digests.add(m.Digest) {
		return nil
	}
	l, err := linksOf(m)
	if err := cmp.Or(err, g.read.add(m)); err != nil {
		return err
	}
	for _, desc := range l.blobs() {
		if g.digests.add(desc.Digest) {
			g.blobs = append(g.blobs, desc)
		}
	}
	for _, desc := range l.Manifests {
		if len(g.digests)-len(g.blobs) > maxGraphManifests {
			return fmt.Errorf("%w: index %s leads to more than %d manifests", snapshotfmt.ErrLimit, m.Digest, maxGraphManifests)
		}
		member, err := r.member(ctx, desc)
		if err == nil {
			err = g.add(ctx, r, member)
		}
		if err != nil {
			return err
		}
	}
	g.manifests = append(g.manifests, m)
	return nil
}

func (r *repository) graphOf(ctx context.Context, m backend.Manifest) (*graph, error) {
	g := new(graph)
	return g, g.add(ctx, r, m)
}

// member returns a manifest that an index lists.
func (r *repository) member(ctx context.Context, desc ocispec.Descriptor) (backend.Manifest, error) {
	if data, ok := embedded(desc); ok {
		return backend.NewManifest(data)
	}
	return r.manifest(ctx, string(desc.Digest))
}

func (g *graph) size() (n int64) {
	for _, desc := range g.blobs {
		n += desc.Size
	}
	return n
}

// graphOfOne is a manifest whose members and blobs need no attention.
func graphOfOne(m backend.Manifest) *graph {
	return &graph{manifests: []backend.Manifest{m}, digests: digestSet{m.Digest: true}}
}

// root is the manifest that was added last.
func (g *graph) root() backend.Manifest { return g.manifests[len(g.manifests)-1] }

// members are the manifests under an index, or else the root itself.
func (g *graph) members() []backend.Manifest { return g.manifests[:max(1, len(g.manifests)-1)] }
