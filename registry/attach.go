package registry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// attachment is a manifest of signatures, or an index of cosign's bundles,
// under a tag that is made from its subject's digest.
type attachment struct {
	tag   string
	graph *graph
}

// attachments returns what is attached to the manifests in subjects.
func (r *repository) attachments(ctx context.Context, subjects *graph) ([]attachment, error) {
	var found []attachment
	for _, subject := range subjects.manifests {
		for _, tag := range []string{signatureTag(subject.Digest), referrersTag(subject.Digest)} {
			list, err := r.attached(ctx, tag)
			if err != nil {
				return nil, err
			}
			if list.Digest == "" {
				continue
			}
			g, err := r.graphOf(ctx, list)
			if err != nil {
				return nil, err
			}
			found = append(found, attachment{tag, g})
		}
	}
	return found, nil
}

// attached returns the manifest under a signatureTag or a referrersTag, or the
// zero Manifest.
func (r *repository) attached(ctx context.Context, tag string) (backend.Manifest, error) {
	m, err := r.manifest(ctx, tag)
	if errors.Is(err, ErrNotFound) {
		m, err = backend.Manifest{}, nil
	}
	subject, _ := subjectOf(tag)
	if err != nil || r.oci() == nil || tag != referrersTag(subject) {
		return m, err
	}
	// Where a registry has the referrers API, cosign writes no tag. There may be
	// one all the same, from before the API or from a copy.
	referrers, err := r.referrers(ctx, subject)
	if len(referrers) == 0 {
		if errors.Is(err, ErrNotFound) || m.Digest != "" {
			err = nil
		}
		return m, err
	}
	index := ocispec.Index{MediaType: ocispec.MediaTypeImageIndex}
	if index.SchemaVersion = 2; m.Digest != "" {
		_ = json.Unmarshal(m.Data, &index) // a damaged tag must not hide what the API lists
	}
	index.Manifests = appendNew(index.Manifests, referrers)
	return encodeManifest(index)
}

// referrers gives ErrNotFound if the registry lacks that API.
func (r *repository) referrers(ctx context.Context, subject digest.Digest) ([]ocispec.Descriptor, error) {
	return ask(ctx, r, "listing signatures", func(ctx context.Context) ([]ocispec.Descriptor, error) {
		return r.oci().Referrers(ctx, subject, maxGraphManifests/2)
	})
}

// attach adds the entries of a to those that its tag holds already.
func (w *writer) attach(ctx context.Context, a attachment) error {
	if err := w.put(ctx, a.graph, new(Result), nil); err != nil {
		return err
	}
	w.needs[a.tag] = true
	_, _, err := w.update(ctx, a.tag, nil, func(current backend.Manifest) (backend.Manifest, error) {
		if current.Digest == "" {
			return a.graph.root(), nil
		}
		both, err := union(current, a.graph.root())
		if err != nil || both.Digest == current.Digest {
			return both, err
		}
		g, err := w.dst.graphOf(ctx, both)
		if err != nil {
			return both, err
		}
		return both, w.put(ctx, g, new(Result), nil)
	})
	return err
}

// union returns current with the layers, or the members, that only added has.
func union(current, added backend.Manifest) (backend.Manifest, error) {
	have, err := linksOf(current)
	if err != nil {
		return current, err
	}
	more, err := linksOf(added)
	if err != nil {
		return current, err
	}
	layers, members := appendNew(have.Layers, more.Layers), appendNew(have.Manifests, more.Manifests)
	switch {
	case len(layers) == len(have.Layers) && len(members) == len(have.Manifests):
		return current, nil
	case len(layers) > maxSignatures || len(members) > maxSignatures:
		return current, fmt.Errorf("a template may have at most %d signatures", maxSignatures)
	case len(members) == 0:
		return newSignatureManifest(layers)
	}
	var index ocispec.Index
	if err := json.Unmarshal(current.Data, &index); err != nil {
		return current, err
	}
	index.Manifests = members
	return encodeManifest(index)
}

func appendNew(list, more []ocispec.Descriptor) []ocispec.Descriptor {
	list = slices.Clone(list)
	for _, desc := range more {
		if !slices.ContainsFunc(list, func(d ocispec.Descriptor) bool {
			return d.Digest == desc.Digest && reflect.DeepEqual(d.Annotations, desc.Annotations)
		}) {
			list = append(list, desc)
		}
	}
	return list
}
