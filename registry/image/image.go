// Package image reads and writes the ordinary container images that templates
// are made from. Images are named as skopeo names them:
//
//	[docker://]HOST/REPO[:TAG][@DIGEST]
//	oci:DIR[:TAG]
//	oci-archive:FILE[:TAG]
//	docker-archive:FILE[:REPO:TAG]
//
// "scratch" is the image with no layers.
package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry"
)

// Errors that callers can tell apart. A registry also gives those of package registry.
var (
	ErrPlatform = errors.New("wrong platform")
	ErrCorrupt  = errors.New("corrupt")
)

// Image is an image for one platform.
type Image struct {
	// Digest is that of the platform's manifest, not of an index around it.
	Digest string
	Config ocispec.Image
	// RawConfig is the configuration as stored, with the fields that only Docker has.
	RawConfig []byte
	Layers    []Layer // the lowest first
}

// Options adjust Open.
type Options struct {
	// Arch is the CPU architecture wanted, as Go spells it. The default is this machine's.
	Arch string
	// Variant, such as v7, prefers the newest image that such a CPU runs. The default is the plainest.
	Variant string
	// CacheDir keeps what is downloaded. Without one, layers stream from the registry.
	CacheDir string
	// BaseDir is where relative paths start. The default is the working directory.
	BaseDir string
	// Registry says how to reach registries: mirrors, a proxy, retries.
	Registry registry.Options
}

// Open reads an image's manifest and configuration. Its layers are not read
// until they are opened, and ctx governs that too.
func Open(ctx context.Context, name string, opts Options) (*Image, error) {
	opts.Arch = cmp.Or(opts.Arch, runtime.GOARCH)
	img, err := open(ctx, name, opts)
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", name, err)
	}
	return img, nil
}

func open(ctx context.Context, name string, opts Options) (*Image, error) {
	if name == "scratch" {
		return New(ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: opts.Arch}}, nil)
	}
	loc, err := parseLocation(name, opts.BaseDir)
	if err != nil {
		return nil, err
	}
	switch loc.transport {
	case transportRegistry:
		return openRemote(ctx, loc.ref, opts)
	case transportLayout:
		if info, err := os.Stat(loc.path); err == nil && !info.IsDir() {
			return nil, fmt.Errorf("it is a file: write oci-archive:%s", loc.path)
		}
		return openLayout(layoutDir(loc.path), loc.name, opts)
	}
	files, err := openArchive(ctx, loc.path, opts.CacheDir)
	if err != nil {
		return nil, err
	}
	if loc.transport == transportOCIArchive {
		return openLayout(files, loc.name, opts)
	}
	return openDockerArchive(files, loc.name, opts.Arch)
}

// New makes an image of layers. It fills in config.RootFS.
func New(config ocispec.Image, layers []Layer) (*Image, error) {
	return (&Image{Config: config, Layers: layers}).sealed()
}

// sealed returns a copy of img whose Config, RawConfig and Digest agree with
// each other and with its layers.
func (img *Image) sealed() (*Image, error) {
	out := *img
	out.Config.RootFS = ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{}}
	for _, l := range img.Layers {
		out.Config.RootFS.DiffIDs = append(out.Config.RootFS.DiffIDs, l.DiffID)
	}
	var stored ocispec.Image
	if json.Unmarshal(img.RawConfig, &stored) != nil || !reflect.DeepEqual(stored, out.Config) {
		raw, err := json.Marshal(out.Config)
		if err != nil {
			return nil, err
		}
		out.RawConfig = raw
	}
	manifest, err := out.manifest()
	out.Digest = manifest.Digest.String()
	return &out, err
}

// manifest returns the image's OCI manifest as a blob.
func (img *Image) manifest() (Layer, error) {
	m := ocispec.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest,
		Config: img.configBlob().descriptor(), Layers: []ocispec.Descriptor{},
	}
	for _, l := range img.Layers {
		m.Layers = append(m.Layers, l.descriptor())
	}
	raw, err := json.Marshal(m)
	return memoryBlob(m.MediaType, raw), err
}

func (img *Image) configBlob() Layer { return memoryBlob(ocispec.MediaTypeImageConfig, img.RawConfig) }

const (
	transportRegistry      = "docker"
	transportLayout        = "oci"
	transportOCIArchive    = "oci-archive"
	transportDockerArchive = "docker-archive"

	forms = "HOST/REPO:TAG, oci:DIR, oci-archive:FILE or docker-archive:FILE"
)

type location struct {
	transport string
	path      string
	name      string // which image of those at path, or ref as it was written
	ref       registry.Ref
}

func parseLocation(s, baseDir string) (location, error) {
	transport, rest, _ := strings.Cut(s, ":")
	switch transport {
	case transportLayout, transportOCIArchive, transportDockerArchive:
		path, name, _ := strings.Cut(rest, ":")
		if path == "" {
			return location{}, fmt.Errorf("it has no path: write %s:PATH", transport)
		}
		if !filepath.IsAbs(path) {
			path = filepath.Join(baseDir, path)
		}
		return location{transport: transport, path: path, name: name}, nil
	case "docker-daemon", "containers-storage":
		return location{}, fmt.Errorf("%s is not supported: use `docker save` or `podman save`, and write docker-archive:FILE", transport)
	}
	if strings.HasPrefix(s, "/") || strings.HasPrefix(s, ".") || strings.HasSuffix(s, ".tar") {
		return location{}, fmt.Errorf("a path needs its kind: write oci:%[1]s, oci-archive:%[1]s or docker-archive:%[1]s", s)
	}
	s = strings.TrimPrefix(s, "docker://")
	ref, err := parseReference(s)
	return location{transport: transportRegistry, name: s, ref: ref}, err
}
