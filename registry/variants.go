package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	// maxVariants is the most variants that one tag may hold.
	maxVariants = 64
	// An index embeds its members up to this many bytes, so that one request
	// tells a host all it needs to choose.
	maxEmbedded = 1 << 20
)

// Variant is one template under a tag.
type Variant struct {
	Digest   digest.Digest
	Manifest []byte
	Platform snapshotfmt.Platform

	template *snapshotfmt.Manifest
	index    backend.Manifest // that lists it, if any
}

// Variants returns the templates that a tag or digest names, newest first. It
// takes one request.
func Variants(ctx context.Context, store Store, tagOrDigest string) ([]Variant, error) {
	r := store.repository()
	m, err := r.manifest(ctx, tagOrDigest)
	if err != nil {
		return nil, err
	}
	variants, err := r.variants(ctx, m)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", r.ref.at(tagOrDigest), err)
	}
	return variants, nil
}

func (r *repository) variants(ctx context.Context, m backend.Manifest) ([]Variant, error) {
	l, err := linksOf(m)
	switch {
	case err != nil:
		return nil, err
	case len(l.Manifests) == 0:
		v, err := newVariant(m.Data)
		return []Variant{v}, err
	case len(l.Manifests) > maxVariants:
		return nil, fmt.Errorf("%w: it has %d variants, and the limit is %d", snapshotfmt.ErrLimit, len(l.Manifests), maxVariants)
	}
	var variants []Variant
	var read manifestBytes
	for _, desc := range l.Manifests {
		member, readErr := r.member(ctx, desc)
		if err := cmp.Or(readErr, read.add(member)); err != nil {
			return nil, err
		}
		// A variant that a later release wrote must not hide the others.
		var v Variant
		if v, err = newVariant(member.Data); err == nil {
			v.index = m
			variants = append(variants, v)
		}
	}
	if len(variants) == 0 {
		return nil, err
	}
	return variants, nil
}

func newVariant(manifest []byte) (Variant, error) {
	t, err := snapshotfmt.ParseManifest(manifest)
	if err != nil {
		return Variant{}, err
	}
	return Variant{Digest: t.Digest, Manifest: manifest, Platform: t.Template.Platform, template: t}, nil
}

// Label names the hosts that the variant is for. Of two variants with one
// label, the newer takes the older's place under a tag.
func (v Variant) Label() string {
	p := v.Platform
	parts := []string{p.Arch, p.VMM, p.SnapshotVersion}
	if p.Emulated {
		parts = append(parts, "emulated")
	} else {
		parts = append(parts, p.HostCPU.Vendor, cpuLabel(p.HostCPU), p.CPUTemplate, modelsLabel(p.CPUModels), kernelSeries(p.HostKernel))
	}
	return strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), " ")
}

// kernelSeries gives linux-6.1 for 6.1.0-18-amd64: a runner's security updates
// do not start a new variant.
func kernelSeries(release string) string {
	if release == "" {
		return ""
	}
	parts := strings.FieldsFunc(release, func(c rune) bool { return c == '.' || c == '-' })
	return "linux-" + strings.Join(parts[:min(2, len(parts))], ".")
}

// merge returns what a tag that names current should name once added is under
// it.
func (r *repository) merge(ctx context.Context, current, added backend.Manifest) (backend.Manifest, error) {
	old, err := r.members(ctx, current)
	if err != nil {
		return backend.Manifest{}, err
	}
	members, err := r.members(ctx, added)
	if err != nil {
		return backend.Manifest{}, err
	}
	taken, present := map[string]bool{}, 0
	for _, m := range members {
		taken[labelOf(m)] = true
		if slices.ContainsFunc(old, func(o backend.Manifest) bool { return o.Digest == m.Digest }) {
			present++
		}
	}
	kept := slices.DeleteFunc(old, func(m backend.Manifest) bool { return labelOf(m) == "" || taken[labelOf(m)] })
	switch {
	case len(kept) == 0:
		return added, nil
	case present == len(members):
		return current, nil
	}
	return newIndex(append(members, kept...))
}

// members returns what an index lists, or else the manifest itself.
func (r *repository) members(ctx context.Context, m backend.Manifest) ([]backend.Manifest, error) {
	if m.Digest == "" {
		return nil, nil
	}
	g, err := r.graphOf(ctx, m)
	if err != nil {
		return nil, err
	}
	return g.members(), nil
}

// labelOf is Variant.Label, or empty for what is not a template. A template
// that we cannot read is like no other.
func labelOf(m backend.Manifest) string {
	if v, err := newVariant(m.Data); err == nil {
		return v.Label() + "."
	}
	if l, err := linksOf(m); err == nil && l.Config != nil && strings.HasPrefix(l.Config.MediaType, "application/vnd.sbxkit.config.") {
		return string(m.Digest)
	}
	return ""
}

func newIndex(members []backend.Manifest) (backend.Manifest, error) {
	if len(members) > maxVariants {
		return backend.Manifest{}, fmt.Errorf("%w: a tag may hold %d variants: start afresh with --replace", snapshotfmt.ErrLimit, maxVariants)
	}
	index := ocispec.Index{MediaType: ocispec.MediaTypeImageIndex, ArtifactType: snapshotfmt.ArtifactType}
	index.SchemaVersion = 2
	room, size := maxEmbedded, manifestBytes(snapshotfmt.MaxManifestSize) // the most that the index can add
	for _, m := range members {
		if err := size.add(m); err != nil {
			return backend.Manifest{}, fmt.Errorf("%w: start afresh with --replace", err)
		}
		desc := m.Descriptor()
		if v, err := newVariant(m.Data); err == nil {
			desc.ArtifactType = snapshotfmt.ArtifactType
			desc.Platform = &ocispec.Platform{OS: "linux", Architecture: v.Platform.Arch}
		}
		if len(m.Data) <= room {
			desc.Data, room = m.Data, room-len(m.Data)
		}
		index.Manifests = append(index.Manifests, desc)
	}
	return encodeManifest(index)
}

func encodeManifest(manifest any) (backend.Manifest, error) {
	data, err := json.Marshal(manifest)
	if err != nil {
		return backend.Manifest{}, err
	}
	return backend.NewManifest(data)
}
