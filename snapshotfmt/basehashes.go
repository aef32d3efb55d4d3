package snapshotfmt

import (
	"context"
	"slices"
)

// HashBase is LoadBase with no store at hand: it reads the index, and hashes the
// template's plain files.
func (t *Template) HashBase(ctx context.Context, files *Bundle) (*Base, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	base := t.baseOf(ix, make([]byte, int(ix.slots())*hashSize))
	for file, name := range t.Config.FileNames() {
		f, err := scanFile(ctx, name, files.Path(name))
		if err != nil {
			return nil, err
		}
		f.Close()
		if err := f.matches(name, t.Config.Files[name]); err != nil {
			return nil, err
		}
		hashes := f.hashes // as many as the index has pages, since both match the config
		for at := range ix.allPages(file) {
			copy(base.hash(at.frame, at.slot), hashes[0][:])
			hashes = hashes[1:]
		}
	}
	return base, base.check()
}

// Hashes returns the base's page hashes, to be kept for ParseBase.
func (b *Base) Hashes() []byte { return slices.Concat(b.hashes...) }

// ParseBase is LoadBase from what Hashes returned, which it checks against the
// config. It reads only the index.
func (t *Template) ParseBase(ctx context.Context, hashes []byte) (*Base, error) {
	ix, err := t.index(ctx)
	if err != nil {
		return nil, err
	}
	if len(hashes) != int(ix.slots())*hashSize {
		return nil, corruptf("%d bytes are not the hashes of %d pages", len(hashes), ix.slots())
	}
	base := t.baseOf(ix, hashes)
	if err := base.check(); err != nil {
		return nil, err
	}
	return base, nil
}

func (t *Template) baseOf(ix *index, hashes []byte) *Base {
	base := &Base{manifest: t.Manifest, ix: ix}
	for pack := range ix.packs {
		first, end := ix.packSlots(pack)
		base.hashes = append(base.hashes, hashes[int(first)*hashSize:int(end)*hashSize])
	}
	return base
}

// check proves the hashes of the slots that are in use, by the files' digests.
func (b *Base) check() error {
	config := b.manifest.Template
	for file, name := range config.FileNames() {
		if b.file(file).identity() != config.Files[name] {
			return corruptf("the page hashes of %s are not those of its %s", b.manifest.Digest, name)
		}
	}
	return nil
}

// file returns what a scan of one of the base's files would find.
func (b *Base) file(file int) *scannedFile {
	want := b.manifest.Template.Files[fileNames[file]]
	f := &scannedFile{size: want.Size, pages: make([]uint32, 0, want.Data/PageSize), hashes: make([]pageHash, 0, want.Data/PageSize)}
	for at := range b.ix.allPages(file) {
		f.pages, f.hashes = append(f.pages, at.page), append(f.hashes, pageHash(b.hash(at.frame, at.slot)))
	}
	return f
}
