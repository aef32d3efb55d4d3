package snapshotfmt

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// PackOptions are all optional.
type PackOptions struct {
	// Hot is stored together, after the vmstate and the scratch disk.
	Hot HotSet
	// Dormant is how many bytes of the bundle most clones never read. They do not
	// add to what is stored beside Hot on a guess, which is a share of the rest.
	Dormant int64
	// Base has packs to refer to, in place of storing their pages again.
	Base *Base
	// Inventory lists what the root filesystem holds.
	Inventory *Inventory
	// Progress is told how many bytes of new pages have been compressed.
	Progress func(done, total int64)

	// Tests make these small.
	packSize   int64
	framePages int
}

// Packed is a template whose blobs are stored, and whose manifest is not yet.
type Packed struct {
	Manifest []byte
	Digest   digest.Digest
	Stats    Stats
	// Inherited lists the base's blobs that the manifest needs. The sink was not
	// given them.
	Inherited []ocispec.Descriptor
}

// Pack writes a bundle's blobs to sink. The same input gives the same bytes. If
// the bundle's config already identifies its files, they must match.
func Pack(ctx context.Context, bundle *Bundle, sink Sink, opts PackOptions) (*Packed, error) {
	if bundle.Config == nil {
		return nil, errors.New("packing: the bundle has no config")
	}
	p := &packer{sink: sink, opts: opts}
	defer p.close()
	if err := p.scan(ctx, bundle, FileNames()...); err != nil {
		return nil, err
	}
	if err := p.makeConfig(*bundle.Config); err != nil {
		return nil, err
	}
	plan := newPlan(p.files)
	plan.dormant = int(opts.Dormant / PageSize)
	plan.markHot(withRestoreFiles(opts.Hot))
	plan.nearby = plan.chooseNearby(opts.Hot)
	plan.markHot(plan.nearby)
	if opts.Base != nil {
		p.adoptPacks(plan, opts.Base, plan.inherit(opts.Base))
	}
	if err := p.writePacks(ctx, plan); err != nil {
		return nil, err
	}
	return p.finish(ctx)
}

// scan hashes the named files of a bundle, and its project drive if it has one.
func (p *packer) scan(ctx context.Context, bundle *Bundle, names ...string) (err error) {
	if p.files[projectID] = new(scannedFile); bundle.Project != "" {
		names = append(names, FileProject)
	}
	for _, name := range names {
		if p.files[fileID(name)], err = scanFile(ctx, name, bundle.Path(name)); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) close() {
	for _, f := range p.files {
		if f != nil && f.File != nil {
			f.Close()
		}
	}
}

type packer struct {
	sink Sink
	opts PackOptions

	files     [fileCount]*scannedFile // the project's is empty if there is none
	config    *Config
	rawConfig []byte
	ix        index
	layers    []ocispec.Descriptor // each pack, then its hashes
	inherited int                  // how many of the first layers are
	inventory ocispec.Descriptor   // one that is stored already, if any
}

func (p *packer) makeConfig(config Config) (err error) {
	recorded := config.Files
	config.FormatVersion, config.Files = Version, make(map[string]File)
	if p.files[projectID].File != nil {
		config.FormatVersion = versionWithProject
	}
	for id, name := range config.FileNames() {
		if want, ok := recorded[name]; ok {
			if err := p.files[id].matches(name, want); err != nil {
				return err
			}
		}
		config.Files[name] = p.files[id].identity()
	}
	if p.rawConfig, err = json.Marshal(config); err != nil {
		return fmt.Errorf("encoding the config: %w", err)
	}
	if p.config, err = ParseConfig(p.rawConfig); err != nil {
		return err
	}
	return checkHotSet(p.opts.Hot, p.config)
}

func (p *packer) writePacks(ctx context.Context, plan *plan) error {
	plan.ids = nil // the largest thing on the heap, and done with

	w := &packWriter{
		plan: plan, ix: &p.ix, sink: p.sink, progress: p.opts.Progress,
		leastSize: cmp.Or(p.opts.packSize, packSize), framePages: cmp.Or(p.opts.framePages, framePages),
	}
	if err := w.write(ctx, plan.streams()); err != nil {
		return err
	}
	for _, pair := range w.layers[p.inherited/2 : len(p.ix.packs)] {
		p.layers = append(p.layers, pair[:]...)
	}
	for file, f := range p.files {
		if err := f.unchanged(); err != nil {
			return err
		}
		p.ix.files[file] = plan.extents(file)
	}
	p.ix.hot, p.ix.nearby = p.opts.Hot, plan.nearby
	return nil
}

// adoptPacks starts the index with some of the base's packs, and renumbers the
// slots of the pages in them.
func (p *packer) adoptPacks(plan *plan, base *Base, packs []int) {
	shift := make([]uint32, len(base.ix.packs))
	for _, pack := range packs {
		first, _ := base.ix.packSlots(pack)
		shift[pack] = first - p.ix.slots()
		p.ix.addPack(true)
		entry := base.ix.packs[pack]
		for _, f := range base.ix.frames[entry.first:entry.end] {
			p.ix.addFrame(f.sum, f.size, f.pages)
		}
		for _, d := range []ocispec.Descriptor{base.manifest.packs[pack], base.manifest.hashes[pack]} {
			p.layers = append(p.layers, ocispec.Descriptor{MediaType: d.MediaType, Digest: d.Digest, Size: d.Size})
		}
	}
	p.inherited = len(p.layers)
	for i := range plan.contents {
		if c := &plan.contents[i]; c.inherited {
			c.slot -= shift[base.ix.frames[c.baseFrame].pack]
		}
	}
}

// finish stores the small blobs, and reads back what it encoded, so that every
// check of a reader holds for a writer too.
func (p *packer) finish(ctx context.Context) (*Packed, error) {
	rawIndex := p.ix.encode(p.config)
	storedIndex, err := compressIndex(rawIndex)
	if err != nil {
		return nil, err
	}
	layers := append([]ocispec.Descriptor{describe(MediaTypeIndex, storedIndex)}, p.layers...)
	if p.opts.Inventory != nil {
		desc, err := p.opts.Inventory.store(ctx, p.sink)
		if err != nil {
			return nil, err
		}
		layers = append(layers, desc)
	} else if p.inventory.Size > 0 {
		layers = append(layers, p.inventory)
	}
	raw, err := encodeManifest(p.config, p.rawConfig, layers)
	if err != nil {
		return nil, err
	}
	manifest, err := ParseManifest(raw)
	if err != nil {
		return nil, err
	}
	if _, err := decodeIndex(rawIndex, manifest); err != nil {
		return nil, fmt.Errorf("writing the index: %w", err)
	}
	if _, err := putBlob(ctx, p.sink, MediaTypeIndex, storedIndex); err != nil {
		return nil, err
	}
	if _, err := putBlob(ctx, p.sink, MediaTypeConfig, p.rawConfig); err != nil {
		return nil, err
	}
	return &Packed{Manifest: raw, Digest: manifest.Digest, Stats: p.ix.stats(manifest), Inherited: p.layers[:p.inherited]}, nil
}
