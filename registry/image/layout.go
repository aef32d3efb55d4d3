package image

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// containerdName is where Docker and containerd put an image's whole name.
const containerdName = "io.containerd.image.name"

// files is a directory or an archive.
type files interface {
	open(name string) (io.ReadCloser, error)
}

type layoutDir string

func (d layoutDir) open(name string) (io.ReadCloser, error) {
	return os.Open(filepath.Join(string(d), name))
}

func readJSONFile(from files, name string, v any) ([]byte, error) {
	r, err := from.open(name)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, maxJSON+1))
	if err == nil && len(data) > maxJSON {
		err = fmt.Errorf("over the limit of %d bytes", maxJSON)
	}
	if err == nil {
		err = decodeJSON(data, v)
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	return data, nil
}

// blobPath takes a digest that has been validated.
func blobPath(d digest.Digest) string {
	return path.Join(ocispec.ImageBlobsDir, d.Algorithm().String(), d.Encoded())
}

// layout is a source in the form of an OCI image layout.
type layout struct{ files }

func (l layout) manifest(desc ocispec.Descriptor) Layer {
	return describedBlob(desc, func() (io.ReadCloser, error) { return l.open(blobPath(desc.Digest)) })
}

func (l layout) config(desc ocispec.Descriptor) Layer { return l.manifest(desc) }

func (l layout) layers(descs []ocispec.Descriptor) []Layer {
	layers := make([]Layer, len(descs))
	for i, desc := range descs {
		layers[i] = l.manifest(desc)
	}
	return layers
}

func openLayout(from files, tag string, opts Options) (*Image, error) {
	var index ocispec.Index
	if _, err := readJSONFile(from, ocispec.ImageIndexFile, &index); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("no OCI layout is there (for the output of `docker save`, write docker-archive:FILE): %w", err)
	} else if err != nil {
		return nil, err
	}
	var tags []string
	var candidates []ocispec.Descriptor
	for _, desc := range index.Manifests {
		name := desc.Annotations[ocispec.AnnotationRefName]
		if name != "" && !slices.Contains(tags, name) && len(tags) < 20 {
			tags = append(tags, name)
		}
		if tag == "" || tag == name || tag == desc.Annotations[containerdName] {
			candidates = append(candidates, desc)
		}
	}
	switch {
	case tag == "" && len(tags) > 1:
		return nil, fmt.Errorf("it holds several images: add :TAG, one of %s", quoteAll(tags))
	case tag != "" && len(candidates) == 0:
		return nil, fmt.Errorf("it has no tag %q, only %s", tag, quoteAll(tags))
	}
	return pick(layout{from}, candidates, opts)
}

func quoteAll(names []string) string {
	if len(names) == 0 {
		return "images with no name"
	}
	return strings.Trim(fmt.Sprintf("%.200q", names), "[]")
}
