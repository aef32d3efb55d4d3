package image

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/registry"
)

const layoutMarker = `{"imageLayoutVersion":"` + ocispec.ImageLayoutVersion + `"}`

// Write stores img's Config and Layers at dest as an OCI image, and returns its
// manifest's digest. The tag, "latest" by default, is written last. A layout
// keeps its other images; an archive is replaced.
func Write(ctx context.Context, dest string, img *Image) (string, error) {
	return WriteVia(ctx, dest, img, registry.Options{})
}

// WriteVia is Write, with settings for reaching a registry.
func WriteVia(ctx context.Context, dest string, img *Image, via registry.Options) (string, error) {
	img, err := img.sealed()
	if err == nil {
		err = write(ctx, dest, img, via)
	}
	if err != nil {
		return "", fmt.Errorf("writing image %s: %w", dest, err)
	}
	return img.Digest, nil
}

// CheckDestination refuses a name that Write would, before any work is spent.
func CheckDestination(dest string) error {
	if _, err := parseDestination(dest); err != nil {
		return fmt.Errorf("destination %s: %w", dest, err)
	}
	return nil
}

func parseDestination(dest string) (location, error) {
	loc, err := parseLocation(dest, "")
	switch {
	case err != nil || loc.transport != transportRegistry:
	case !namesHost(loc.name): // a mistyped file name must not publish on Docker Hub
		err = fmt.Errorf("it names no registry: write oci:%s for a directory, or %s", dest, forms)
	case loc.ref.Digest != "":
		err = errors.New("an image's digest cannot be chosen: name a tag")
	}
	return loc, err
}

func write(ctx context.Context, dest string, img *Image, via registry.Options) error {
	loc, err := parseDestination(dest)
	if err != nil {
		return err
	}
	manifest, err := img.manifest()
	if err != nil {
		return err
	}
	var blobs []Layer
	seen := map[digest.Digest]bool{}
	for _, blob := range append(slices.Clone(img.Layers), img.configBlob()) {
		if err := blob.Digest.Validate(); err != nil {
			return fmt.Errorf("digest %.100q: %w", blob.Digest, err)
		}
		if !seen[blob.Digest] {
			seen[blob.Digest], blobs = true, append(blobs, blob)
		}
	}
	if loc.transport == transportRegistry {
		return push(ctx, loc.ref, blobs, manifest, via)
	}

	blobs = append(blobs, manifest)
	entry := manifest.descriptor()
	entry.Platform = &img.Config.Platform
	entry.Annotations = map[string]string{ocispec.AnnotationRefName: cmp.Or(loc.name, "latest")}
	if loc.transport == transportLayout {
		return writeLayout(ctx, loc.path, blobs, entry)
	}
	members := map[string]any{ocispec.ImageLayoutFile: json.RawMessage(layoutMarker)}
	if loc.transport == transportDockerArchive {
		// As Docker itself writes them: a layout, with its older index beside OCI's.
		if members[dockerManifestFile], err = dockerIndex(img, loc.name, entry.Annotations); err != nil {
			return err
		}
	}
	members[ocispec.ImageIndexFile] = newIndex(entry)
	return atomicfile.Write(loc.path, func(f *os.File) error { return writeArchive(ctx, f, blobs, members) })
}

func newIndex(entries ...ocispec.Descriptor) ocispec.Index {
	return ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex, Manifests: entries}
}

// dockerIndex also names the image in annotations as Docker would.
func dockerIndex(img *Image, repoTag string, annotations map[string]string) ([]dockerEntry, error) {
	entry := dockerEntry{Config: blobPath(img.configBlob().Digest), Layers: []string{}}
	for _, l := range img.Layers {
		entry.Layers = append(entry.Layers, blobPath(l.Digest))
	}
	if repoTag != "" {
		tag, err := name.NewTag(repoTag)
		if err != nil {
			return nil, fmt.Errorf("write docker-archive:FILE:REPO:TAG: %w", err)
		}
		full := strings.Replace(tag.Name(), name.DefaultRegistry+"/", "docker.io/", 1)
		entry.RepoTags = []string{full}
		annotations[containerdName], annotations[ocispec.AnnotationRefName] = full, tag.TagStr()
	}
	return []dockerEntry{entry}, nil
}

func writeArchive(ctx context.Context, w io.Writer, blobs []Layer, documents map[string]any) error {
	out := tar.NewWriter(w)
	add := func(name string, blob Layer) error {
		if err := cmp.Or(ctx.Err(), out.WriteHeader(&tar.Header{Name: name, Size: blob.Size, Mode: 0o644})); err != nil {
			return err
		}
		return blob.copyTo(out)
	}
	for _, blob := range blobs {
		if err := add(blobPath(blob.Digest), blob); err != nil {
			return err
		}
	}
	for _, name := range []string{ocispec.ImageLayoutFile, ocispec.ImageIndexFile, dockerManifestFile} {
		if documents[name] == nil {
			continue
		}
		data, err := json.Marshal(documents[name])
		if err == nil {
			err = add(name, memoryBlob("", data))
		}
		if err != nil {
			return err
		}
	}
	return out.Close()
}

func writeLayout(ctx context.Context, dir string, blobs []Layer, entry ocispec.Descriptor) error {
	for _, blob := range blobs {
		if err := cmp.Or(ctx.Err(), blobCache(dir).put(blob)); err != nil {
			return err
		}
	}
	// Two writers must not lose each other's tag.
	lock, err := flock.Open(dir, flock.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	index := newIndex()
	if _, err := readJSONFile(layoutDir(dir), ocispec.ImageIndexFile, &index); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	index.Manifests = append(slices.DeleteFunc(index.Manifests, func(old ocispec.Descriptor) bool {
		return old.Annotations[ocispec.AnnotationRefName] == entry.Annotations[ocispec.AnnotationRefName]
	}), entry)
	data, err := json.Marshal(index)
	if err != nil {
		return err
	}
	if err := atomicfile.WriteBytes(filepath.Join(dir, ocispec.ImageLayoutFile), []byte(layoutMarker)); err != nil {
		return err
	}
	return atomicfile.WriteBytes(filepath.Join(dir, ocispec.ImageIndexFile), data)
}
