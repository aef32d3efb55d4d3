package snapshotfmt

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/jsonlimit"
)

// The media types of a template and its blobs.
const (
	ArtifactType       = "application/vnd.sbxkit.template.v1"
	MediaTypeConfig    = "application/vnd.sbxkit.config.v1+json"
	MediaTypeIndex     = "application/vnd.sbxkit.index.v1+zstd"
	MediaTypePack      = "application/vnd.sbxkit.pack.v1+zstd"
	MediaTypeHashes    = "application/vnd.sbxkit.hashes.v1"
	MediaTypeInventory = "application/vnd.sbxkit.inventory.v1+zstd"
)

// Manifest is a template's OCI manifest, checked.
type Manifest struct {
	ocispec.Manifest
	// Digest identifies the template.
	Digest digest.Digest `json:"-"`
	// Template is the config. The manifest embeds it, so that a host learns
	// from one small read whether it can restore the template.
	Template *Config `json:"-"`

	index     ocispec.Descriptor
	inventory ocispec.Descriptor // zero if there is none
	packs     []ocispec.Descriptor
	hashes    []ocispec.Descriptor // of each pack
}

// ParseManifest checks raw, whose digest the caller has verified or will trust.
func ParseManifest(raw []byte) (*Manifest, error) {
	if err := checkLimit("the manifest's size", len(raw), MaxManifestSize); err != nil {
		return nil, err
	}
	if err := jsonlimit.Check(raw); err != nil {
		return nil, fmt.Errorf("%w: the manifest: %w", ErrLimit, err)
	}
	m := &Manifest{Digest: digest.FromBytes(raw)}
	if err := json.Unmarshal(raw, &m.Manifest); err != nil {
		return nil, corruptf("manifest: %v", err)
	}
	switch kind := m.Config.MediaType; {
	case kind == MediaTypeConfig && m.SchemaVersion == 2:
	case strings.HasPrefix(kind, "application/vnd.sbxkit.config."):
		return nil, fmt.Errorf("%w %q: upgrade sbxkit", ErrVersion, kind)
	default:
		return nil, fmt.Errorf("%w (its type is %q): make one from an image with sbxbuild build",
			ErrNotTemplate, cmp.Or(m.ArtifactType, kind, m.MediaType))
	}
	if int64(len(m.Config.Data)) != m.Config.Size || digest.FromBytes(m.Config.Data) != m.Config.Digest {
		return nil, corruptf("the config in the manifest does not match its digest")
	}
	var err error
	if m.Template, err = ParseConfig(m.Config.Data); err != nil {
		return nil, err
	}
	if err := m.sortLayers(); err != nil {
		return nil, err
	}
	return m, nil
}

// sortLayers files the layers by kind. It passes over kinds that it does not
// know, so that a later release can add optional ones.
func (m *Manifest) sortLayers() error {
	if err := checkLimit("the number of layers", len(m.Layers), MaxLayers); err != nil {
		return err
	}
	indexes := 0
	for _, layer := range m.Layers {
		if !isSHA256(layer.Digest) || layer.Size <= 0 {
			return corruptf("the manifest lists a layer with digest %q and size %d", layer.Digest, layer.Size)
		}
		limit := int64(maxFileSize)
		switch layer.MediaType {
		case MediaTypeIndex:
			m.index, limit = layer, maxIndexSize
			indexes++
		case MediaTypeInventory:
			m.inventory, limit = layer, maxIndexSize
		case MediaTypePack:
			m.packs = append(m.packs, layer)
		case MediaTypeHashes:
			m.hashes, limit = append(m.hashes, layer), maxSlots*hashSize
		}
		if err := checkLimit("the size of a layer of type "+layer.MediaType, layer.Size, limit); err != nil {
			return err
		}
	}
	if indexes != 1 || len(m.packs) != len(m.hashes) {
		return corruptf("the manifest lists %d indexes, %d packs and %d hash lists", indexes, len(m.packs), len(m.hashes))
	}
	return nil
}

// isSHA256 is Digest.Validate without the regular expression, which would be
// the larger part of opening a cached template.
func isSHA256(d digest.Digest) bool {
	hex, ok := strings.CutPrefix(string(d), "sha256:")
	return ok && len(hex) == 64 && strings.Trim(hex, "0123456789abcdef") == ""
}

// Blobs lists every blob that a store must hold for the template, config first.
func (m *Manifest) Blobs() []ocispec.Descriptor {
	config := m.Config
	config.Data = nil
	return append([]ocispec.Descriptor{config}, m.Layers...)
}

// Size is the number of bytes in the template's blobs.
func (m *Manifest) Size() int64 {
	size := m.Config.Size
	for _, layer := range m.Layers {
		size += layer.Size
	}
	return size
}

func encodeManifest(config *Config, rawConfig []byte, layers []ocispec.Descriptor) ([]byte, error) {
	embedded := describe(MediaTypeConfig, rawConfig)
	embedded.Data = rawConfig
	return json.Marshal(ocispec.Manifest{
		Versioned:    specs.Versioned{SchemaVersion: 2},
		MediaType:    ocispec.MediaTypeImageManifest,
		ArtifactType: ArtifactType,
		Config:       embedded,
		Layers:       layers,
		Annotations: map[string]string{
			ocispec.AnnotationTitle:   config.Name,
			ocispec.AnnotationCreated: config.Created.UTC().Format(time.RFC3339),
		},
	})
}
