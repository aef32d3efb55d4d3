package registry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/ocistore"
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
	subject, _ := subjectOf(tag)
	// Where a registry has the referrers API, cosign writes no tag.
	api, ok := r.backend.(*ocistore.Store)
	if ok && errors.Is(err, ErrNotFound) && tag == referrersTag(subject) {
		err = r.retry(ctx, "listing signatures", func() (err error) {
			m, err = api.Referrers(ctx, subject)
			return err
		})
	}
	if errors.Is(err, ErrNotFound) {
		return backend.Manifest{}, nil
	}
	return m, err
}

// attach adds the entries of a to those that its tag holds already.
func (w *writer) attach(ctx context.Context, a attachment) error {
	if err := w.put(ctx, a.graph, new(Result), nil); err != nil {
		return err
	}
	_, _, err := w.update(ctx, a.tag, false, func(current backend.Manifest) (backend.Manifest, error) {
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
