package image

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/types"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/jsonlimit"
)

const (
	maxJSON       = 8 << 20 // a manifest, an index or a configuration
	maxIndexDepth = 4
	maxManifests  = 64 // read in search of a platform
)

// source has an image's blobs. Their descriptors have not been checked.
type source interface {
	manifest(ocispec.Descriptor) Layer
	config(ocispec.Descriptor) Layer
	layers([]ocispec.Descriptor) []Layer
}

// document is a manifest or an index, OCI's or Docker's.
type document struct {
	SchemaVersion int                  `json:"schemaVersion"`
	Manifests     []ocispec.Descriptor `json:"manifests"`
	Config        *ocispec.Descriptor  `json:"config"`
	Layers        []ocispec.Descriptor `json:"layers"`
}

func readJSON(blob Layer, v any) ([]byte, error) {
	if blob.Size > maxJSON {
		return nil, fmt.Errorf("%.100s has %d bytes of JSON, over the limit of %d", blob.Digest, blob.Size, maxJSON)
	}
	var buf bytes.Buffer
	if err := blob.copyTo(&buf); err != nil {
		return nil, err
	}
	if err := decodeJSON(buf.Bytes(), v); err != nil {
		return nil, fmt.Errorf("reading %s: %w", blob.Digest, err)
	}
	return buf.Bytes(), nil
}

func decodeJSON(data []byte, v any) error {
	if err := jsonlimit.Check(data); err != nil {
		return err
	}
	return json.Unmarshal(data, v)
}

// picker looks through manifests and indexes for an architecture's image.
type picker struct {
	source        source
	arch, variant string
	others        []string // the platforms passed over
	read          int
}

func pick(src source, candidates []ocispec.Descriptor, opts Options) (*Image, error) {
	p := &picker{source: src, arch: opts.Arch, variant: opts.Variant}
	img, err := p.search(candidates, 0)
	switch {
	case img != nil || err != nil:
		return img, err
	case len(p.others) == 0:
		return nil, errors.New("its index lists no image")
	}
	return nil, wrongPlatform(p.others, p.arch)
}

func wrongPlatform(have []string, arch string) error {
	slices.Sort(have)
	return fmt.Errorf("%w: it is for %.500s, and the guest is linux/%s: use an image built for that",
		ErrPlatform, strings.Join(slices.Compact(have), ", "), arch)
}

// search returns nil if no candidate is for the architecture.
func (p *picker) search(candidates []ocispec.Descriptor, depth int) (*Image, error) {
	// amd64/v3 does not run everywhere, so past the variant that is wanted the plainest goes first.
	slices.SortStableFunc(candidates, func(a, b ocispec.Descriptor) int {
		if max(variant(a), variant(b)) <= p.variant {
			a, b = b, a
		}
		return strings.Compare(variant(a), variant(b))
	})
	for _, desc := range candidates {
		if desc.Platform != nil && !p.accepts(*desc.Platform) {
			continue
		}
		if p.read++; p.read > maxManifests || depth > maxIndexDepth {
			return nil, errors.New("its indexes are too many or too deeply nested")
		}
		var doc document
		if _, err := readJSON(p.source.manifest(desc), &doc); err != nil {
			return nil, err
		}
		img, err := p.load(desc, doc, depth)
		if img != nil || err != nil {
			return img, err
		}
	}
	return nil, nil
}

func variant(desc ocispec.Descriptor) string {
	if desc.Platform == nil {
		return ""
	}
	return desc.Platform.Variant
}

func (p *picker) accepts(platform ocispec.Platform) bool {
	if runsOn(platform, p.arch) {
		return true
	}
	if platform.OS != "unknown" { // which is how BuildKit marks an attestation
		p.others = append(p.others, platformName(platform))
	}
	return false
}

// runsOn gives an image that does not say what it is for the benefit of the doubt.
func runsOn(p ocispec.Platform, arch string) bool {
	alias := map[string]string{"": arch, "x86_64": "amd64", "aarch64": "arm64"}
	return (p.OS == "linux" || p.OS == "") && (p.Architecture == arch || alias[p.Architecture] == arch)
}

func platformName(p ocispec.Platform) string {
	return strings.Trim(fmt.Sprintf("%q", p.OS+"/"+p.Architecture), `"`)
}

func (p *picker) load(desc ocispec.Descriptor, doc document, depth int) (*Image, error) {
	switch {
	case doc.SchemaVersion != 2:
		return nil, fmt.Errorf("its manifest has schema version %d, not 2: convert it with `skopeo copy`", doc.SchemaVersion)
	case doc.Config == nil:
		return p.search(doc.Manifests, depth+1)
	case doc.Config.MediaType != ocispec.MediaTypeImageConfig && doc.Config.MediaType != string(types.DockerConfigJSON):
		return nil, fmt.Errorf("it is not a container image but an artifact of type %.200q", doc.Config.MediaType)
	}
	img := &Image{Digest: desc.Digest.String()}
	var err error
	if img.RawConfig, err = readJSON(p.source.config(*doc.Config), &img.Config); err != nil {
		return nil, err
	}
	if !p.accepts(img.Config.Platform) {
		return nil, nil
	}
	for i, layer := range doc.Layers {
		if err := layer.Digest.Validate(); err != nil {
			return nil, fmt.Errorf("layer %d: %w", i+1, err)
		}
		if doc.Layers[i].MediaType, err = layerType(layer.MediaType); err != nil {
			return nil, fmt.Errorf("layer %d: %w", i+1, err)
		}
	}
	return img.withLayers(p.source.layers(doc.Layers))
}

func (img *Image) withLayers(layers []Layer) (*Image, error) {
	diffIDs := img.Config.RootFS.DiffIDs
	if len(diffIDs) != len(layers) {
		return nil, fmt.Errorf("it is %w: it has %d layers, and its configuration lists %d", ErrCorrupt, len(layers), len(diffIDs))
	}
	for i := range layers {
		layers[i].DiffID = diffIDs[i]
	}
	img.Layers = layers
	return img, nil
}

// layerType gives OCI's name for the several kinds of tar that OCI and Docker have.
func layerType(mediaType string) (string, error) {
	_, compression, isTar := strings.Cut(mediaType, ".tar")
	switch compression = strings.TrimLeft(compression, ".+"); {
	case isTar && compression == "":
		return ocispec.MediaTypeImageLayer, nil
	case isTar && (compression == "gzip" || compression == "zstd"):
		return ocispec.MediaTypeImageLayer + "+" + compression, nil
	}
	return "", fmt.Errorf("its type %.200q is not a plain, gzip or zstd tar", mediaType)
}
