package stepcache

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/registry"
)

// In a store, a cache is an OCI artifact whose layers are annotated with their keys.
const (
	configType = "application/vnd.sbxkit.stepcache.config.v1+json"
	config     = `{"version":1}`

	annotationKeys   = "dev.sbxkit.step.keys"
	annotationDiffID = "dev.sbxkit.step.diff-id"

	// maxLayers is what every registry takes. Later steps are left out.
	maxLayers    = 256
	maxLayerSize = 128 << 30
	defaultTag   = "cache"
	uploads      = 4
)

// Remote is a cache in a store.
type Remote struct {
	Store registry.Store
	Tag   string // default: "cache"
}

func (r Remote) tag() string { return cmp.Or(r.Tag, defaultTag) }

func (r Remote) String() string { return r.Store.Ref().WithTag(r.tag()).String() }

type offer struct {
	layer Layer
	from  Remote
}

// Import lets FindLayer draw on a remote cache. It downloads no layer.
func (c *Cache) Import(ctx context.Context, from Remote) error {
	layers, err := from.read(ctx)
	if err != nil {
		return fmt.Errorf("reading %s: %w", from, err)
	}
	for _, l := range layers {
		for _, key := range l.Keys {
			c.offered[key] = append(c.offered[key], offer{l, from})
		}
	}
	return nil
}

func (c *Cache) fetch(ctx context.Context, o offer) (Layer, error) {
	l := o.layer
	l.path = c.TempPath()
	if err := download(ctx, o.from.Store, l); err != nil {
		os.Remove(l.path)
		return Layer{}, fmt.Errorf("fetching layer %s from %s: %w", l.Digest, o.from, err)
	}
	return l, nil
}

func download(ctx context.Context, store registry.Store, l Layer) error {
	blob, err := store.ReadBlob(ctx, l.Digest, 0, l.Size)
	if err != nil {
		return err
	}
	defer blob.Close()
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	verifier := l.Digest.Verifier()
	if _, err := io.CopyN(io.MultiWriter(file, verifier), blob, l.Size); err != nil {
		return err
	}
	if !verifier.Verified() {
		return errors.New("its bytes have another digest")
	}
	return file.Close()
}

// Export stores the layers that this build kept. After a whole build they replace
// what the remote held; after a failed one they join it. The tag moves last.
func (c *Cache) Export(ctx context.Context, to Remote, whole bool) error {
	if err := c.export(ctx, to, whole); err != nil {
		return fmt.Errorf("writing the step cache to %s: %w", to, err)
	}
	return nil
}

func (c *Cache) export(ctx context.Context, to Remote, whole bool) error {
	if len(c.used) == 0 {
		return nil
	}
	// Reading also keeps a mistyped tag from replacing a template.
	earlier, err := to.read(ctx)
	if err != nil && !errors.Is(err, registry.ErrNotFound) {
		return err
	}
	if whole {
		earlier = nil
	}
	layers := merge(slices.Concat(c.used, earlier))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(uploads)
	put := func(desc ocispec.Descriptor, open func() (io.ReadCloser, error)) {
		group.Go(func() error {
			if size, err := to.Store.StatBlob(groupCtx, desc.Digest); err == nil && size == desc.Size {
				return nil
			}
			return to.Store.PutBlob(groupCtx, desc, open)
		})
	}
	put(configDescriptor(), func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(config)), nil })
	for _, l := range layers {
		if l.path != "" {
			put(l.descriptor(), l.Image().Open)
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	manifest, err := encodeManifest(layers)
	if err != nil {
		return err
	}
	return to.Store.PutManifest(ctx, to.tag(), manifest)
}

// merge lists each blob and each key once, preferring the first.
func merge(layers []Layer) []Layer {
	var merged []Layer
	taken := map[string]bool{}
	for _, l := range layers {
		l.Keys = slices.DeleteFunc(slices.Clone(l.Keys), func(key string) bool { return taken[key] })
		for _, key := range l.Keys {
			taken[key] = true
		}
		if i := slices.IndexFunc(merged, func(other Layer) bool { return other.Digest == l.Digest }); i >= 0 {
			merged[i].Keys = append(merged[i].Keys, l.Keys...)
		} else if len(l.Keys) > 0 && len(merged) < maxLayers && l.Size <= maxLayerSize {
			merged = append(merged, l)
		}
	}
	return merged
}

func configDescriptor() ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: configType, Digest: digest.FromString(config), Size: int64(len(config))}
}

func encodeManifest(layers []Layer) ([]byte, error) {
	m := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest, Config: configDescriptor()}
	for _, l := range layers {
		desc := l.descriptor()
		desc.Annotations = map[string]string{annotationKeys: strings.Join(l.Keys, " "), annotationDiffID: l.DiffID.String()}
		m.Layers = append(m.Layers, desc)
	}
	return json.Marshal(m)
}

func (r Remote) read(ctx context.Context) ([]Layer, error) {
	raw, err := r.Store.ReadManifest(ctx, r.tag())
	if err != nil {
		return nil, err
	}
	return decodeManifest(raw)
}

func decodeManifest(raw []byte) ([]Layer, error) {
	var m ocispec.Manifest
	if json.Unmarshal(raw, &m) != nil || m.Config.MediaType != configType {
		return nil, errors.New("the tag names something other than a step cache: give the cache a tag of its own")
	}
	if len(m.Layers) > maxLayers {
		return nil, fmt.Errorf("it lists %d layers, and the limit is %d", len(m.Layers), maxLayers)
	}
	var layers []Layer
	for i, desc := range m.Layers {
		l := Layer{
			Keys: strings.Fields(desc.Annotations[annotationKeys]), DiffID: digest.Digest(desc.Annotations[annotationDiffID]),
			Digest: desc.Digest, Size: desc.Size,
		}
		if l.Digest.Validate() != nil || l.DiffID.Validate() != nil || l.Size <= 0 || l.Size > maxLayerSize {
			return nil, fmt.Errorf("its layer %d is malformed", i)
		}
		layers = append(layers, l)
	}
	return layers, nil
}
