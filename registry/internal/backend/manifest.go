package backend

import (
	_ "crypto/sha256" // go-digest looks it up by name
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/jsonlimit"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Manifest is an OCI manifest or index, byte for byte.
type Manifest struct {
	Digest    digest.Digest
	MediaType string
	Data      []byte
}

// NewManifest finds the digest and media type of data.
func NewManifest(data []byte) (Manifest, error) {
	if len(data) > snapshotfmt.MaxManifestSize {
		return Manifest{}, fmt.Errorf("%w: the manifest is larger than the limit of 4 MiB", snapshotfmt.ErrCorrupt)
	}
	if err := jsonlimit.Check(data); err != nil {
		return Manifest{}, fmt.Errorf("%w: the manifest: %w", snapshotfmt.ErrLimit, err)
	}
	var head struct {
		MediaType string          `json:"mediaType"`
		Manifests json.RawMessage `json:"manifests"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return Manifest{}, fmt.Errorf("%w: the manifest is not a JSON object: %w", snapshotfmt.ErrCorrupt, err)
	}
	m := Manifest{Digest: digest.FromBytes(data), MediaType: head.MediaType, Data: data}
	if m.MediaType == "" {
		m.MediaType = ocispec.MediaTypeImageManifest
		if head.Manifests != nil {
			m.MediaType = ocispec.MediaTypeImageIndex
		}
	}
	return m, nil
}

// ReadManifest reads a manifest whose digest must be want, unless that is empty.
func ReadManifest(r io.Reader, want digest.Digest) (Manifest, error) {
	data, err := io.ReadAll(io.LimitReader(r, snapshotfmt.MaxManifestSize+1))
	if err != nil {
		return Manifest{}, err
	}
	if want != "" && len(data) <= snapshotfmt.MaxManifestSize && digest.FromBytes(data) != want {
		return Manifest{}, fmt.Errorf("%w: manifest %s does not match its digest", snapshotfmt.ErrCorrupt, want)
	}
	return NewManifest(data)
}

// Descriptor describes the manifest.
func (m Manifest) Descriptor() ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: m.MediaType, Digest: m.Digest, Size: int64(len(m.Data))}
}

// AsDigest tells a digest from a tag, which cannot hold a colon.
func AsDigest(tagOrDigest string) (digest.Digest, bool) {
	if !strings.Contains(tagOrDigest, ":") {
		return "", false
	}
	return digest.Digest(tagOrDigest), true
}

// CheckDigest refuses anything but SHA-256 in lower-case hex. Digests become
// file names and URLs, and come from manifests that nothing has vouched for.
func CheckDigest(d digest.Digest) error {
	hex, ok := strings.CutPrefix(string(d), "sha256:")
	if !ok || len(hex) != 64 || strings.Trim(hex, "0123456789abcdef") != "" {
		return fmt.Errorf("%q is not a digest: write sha256: and 64 hex digits", d)
	}
	return nil
}

// Rereadable marks a spoiled answer, met on the way to a write, as worth
// asking for again.
func Rereadable(err error) error {
	if errors.Is(err, snapshotfmt.ErrCorrupt) {
		return Temporary(err)
	}
	return err
}
