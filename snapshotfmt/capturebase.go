package snapshotfmt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"runtime"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

// mostTidied bounds the bytes that a snapshot stores again so as to let go of
// its predecessor's packs that are nearly all dead.
const mostTidied = 256 << 10

// inheritAll adopts each pack, of the template or the previous snapshot, that has
// a page of the capture.
func (p *packer) inheritAll(ctx context.Context, plan *plan, template *Bundle, opts *CaptureOptions) error {
	base := opts.Base
	if opts.Previous != nil {
		base = plan.findInPrevious(ctx, base, opts.Previous)
	}
	plan.findInBase(opts.Base) // last, since hosts are likelier to have it
	used := plan.packUse(base.ix)
	keep := chooseAll(base, used, len(opts.Base.ix.packs))

	inventory := opts.Base.manifest.inventory
	var needed []ocispec.Descriptor
	if inventory.Size > 0 {
		needed = append(needed, inventory)
	}
	for pack, kept := range keep {
		if kept {
			needed = append(needed, base.manifest.packs[pack], base.manifest.hashes[pack])
		}
	}
	missing := make(map[digest.Digest]bool)
	if opts.Missing != nil {
		blobs, err := opts.Missing(ctx, needed)
		if err != nil {
			return err
		}
		for _, blob := range blobs {
			missing[blob.Digest] = true
		}
	}
	if !missing[inventory.Digest] {
		p.inventory = inventory
	}
	r := &remaker{base: opts.Base, template: template, sink: p.sink}
	defer r.close()
	for pack := range keep {
		if keep[pack] && (missing[base.manifest.packs[pack].Digest] || missing[base.manifest.hashes[pack].Digest]) {
			err := r.remake(ctx, pack)
			if keep[pack] = err == nil; err != nil && !errors.Is(err, errCannotRemake) {
				return err
			}
		}
	}
	p.adoptPacks(plan, base, plan.keepPacks(base, keep))
	return nil
}

// findInPrevious matches the pages that the previous snapshot uses, in those of
// its packs that base lacks. It returns base with these packs appended.
func (p *plan) findInPrevious(ctx context.Context, base *Base, previous *Template) *Base {
	ix, err := previous.index(ctx)
	if err != nil {
		return base
	}
	var own []int
	for pack, desc := range previous.Manifest.packs {
		if !slices.ContainsFunc(base.manifest.packs, func(d ocispec.Descriptor) bool { return d.Digest == desc.Digest }) {
			own = append(own, pack)
		}
	}
	hashes := make([][]byte, len(own))
	var group errgroup.Group
	group.SetLimit(8)
	for i, pack := range own {
		group.Go(func() (err error) {
			hashes[i], err = readBlob(ctx, previous.source, "page hashes", previous.Manifest.hashes[pack])
			return err
		})
	}
	if group.Wait() != nil {
		return base
	}

	both := &Base{
		manifest: &Manifest{packs: slices.Clone(base.manifest.packs), hashes: slices.Clone(base.manifest.hashes)},
		ix:       &index{packs: slices.Clone(base.ix.packs), frames: slices.Clone(base.ix.frames)},
		hashes:   slices.Concat(base.hashes, hashes),
	}
	owners := ix.owners()
	for _, pack := range own {
		both.manifest.packs = append(both.manifest.packs, previous.Manifest.packs[pack])
		both.manifest.hashes = append(both.manifest.hashes, previous.Manifest.hashes[pack])
		both.ix.addPack(true)
		for _, f := range ix.frames[ix.packs[pack].first:ix.packs[pack].end] {
			slot := both.ix.addFrame(f.sum, f.size, f.pages)
			for n := range uint32(f.pages) {
				if owners[f.slot+n] < fileCount {
					p.match(both, len(both.ix.frames)-1, slot+n)
				}
			}
		}
	}
	return both
}

// chooseAll marks every pack that is used, but for the least used when there are
// too many, and a few of the previous snapshot's, which follow the template's.
func chooseAll(base *Base, used []int64, templatePacks int) []bool {
	var packs []int
	for pack, bytes := range used {
		if bytes > 0 {
			packs = append(packs, pack)
		}
	}
	slices.SortStableFunc(packs, func(a, b int) int { return cmp.Compare(used[a], used[b]) })
	keep, again := make([]bool, len(used)), int64(0)
	for rank, pack := range packs {
		dead := pack >= templatePacks && float64(used[pack]) < leastPackUse*float64(base.manifest.packs[pack].Size)
		if keep[pack] = len(packs)-rank <= mostInherited && (!dead || again+used[pack] > mostTidied); !keep[pack] {
			again += used[pack]
		}
	}
	return keep
}

// errCannotRemake is for a pack that has pages which the template's files do not,
// or that another compressor wrote.
var errCannotRemake = errors.New("the pack cannot be made again")

// remaker makes a template's packs again from its plain files. Hosts that have the
// template know those frames, and would have to download any others.
type remaker struct {
	base     *Base
	template *Bundle
	sink     Sink
	plan     *plan // of the template's files, made when first needed
	files    packer
}

func (r *remaker) close() { r.files.close() }

func (r *remaker) open(ctx context.Context) (err error) {
	r.files.files[projectID] = new(scannedFile)
	for file := range r.template.Config.FileNames() {
		if r.files.files[file], err = templateFile(ctx, r.template, r.base, file); err != nil {
			return err
		}
	}
	r.plan = newPlan(r.files.files)
	return nil
}

func (r *remaker) remake(ctx context.Context, pack int) error {
	if pack >= len(r.base.ix.packs) {
		return errCannotRemake
	}
	if r.plan == nil {
		if err := r.open(ctx); err != nil {
			return err
		}
	}
	var ids []uint32
	for hash := range slices.Chunk(r.base.hashes[pack], hashSize) {
		id, ok := r.plan.ids[pageHash(hash)]
		if !ok {
			return errCannotRemake
		}
		ids = append(ids, id)
	}
	enc, err := newFrameEncoder()
	if err != nil {
		return err
	}
	desc, entry := r.base.manifest.packs[pack], r.base.ix.packs[pack]
	data, frames := make([]byte, desc.Size), r.base.ix.frames[entry.first:entry.end]
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(min(runtime.GOMAXPROCS(0), mostWorkers))
	for _, f := range frames {
		group.Go(func() error {
			pages := make([]byte, int(f.pages)*PageSize)
			if err := cmp.Or(groupCtx.Err(), r.plan.read(ids[f.slot-frames[0].slot:][:f.pages], pages)); err != nil {
				return err
			}
			stored := enc.EncodeAll(pages, nil)
			if sha256.Sum256(stored) != f.sum {
				return errCannotRemake
			}
			copy(data[f.offset:f.end()], stored)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if digest.FromBytes(data) != desc.Digest || digest.FromBytes(r.base.hashes[pack]) != r.base.manifest.hashes[pack].Digest {
		return errCannotRemake
	}
	if _, err := putBlob(ctx, r.sink, MediaTypePack, data); err != nil {
		return err
	}
	_, err = putBlob(ctx, r.sink, MediaTypeHashes, r.base.hashes[pack])
	return err
}
