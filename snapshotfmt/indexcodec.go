package snapshotfmt

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/klauspost/compress/zstd"
)

// indexMagic is followed by the format's version, as a byte.
const indexMagic = "SBXI"

// encode writes the index a column at a time, since like values compress
// better together, and a cold start waits for all of it.
func (ix *index) encode(config *Config) []byte {
	out, names := append([]byte(indexMagic), byte(config.FormatVersion)), config.FileNames()
	put := func(n int64) { out = binary.AppendUvarint(out, uint64(n)) }
	for _, name := range names {
		out = append(out, rawDigest(config.Files[name])...)
	}
	put(int64(len(ix.packs)))
	for _, p := range ix.packs {
		var flags int64
		if p.inherited {
			flags = 1
		}
		put(flags)
		put(int64(p.end - p.first))
		for _, f := range ix.frames[p.first:p.end] {
			put(int64(f.pages))
			put(int64(f.size))
		}
	}
	for _, f := range ix.frames {
		out = append(out, f.sum[:]...)
	}
	for _, extents := range ix.files[:len(names)] {
		put(int64(len(extents)))
		var page, slot int64
		for _, e := range extents {
			put(int64(e.page) - page)
			put(int64(e.count))
			page = int64(e.page + e.count)
		}
		for _, e := range extents {
			out = binary.AppendVarint(out, int64(e.slot)-slot)
			slot = int64(e.slot + e.count)
		}
	}
	put(int64(len(ix.hot) + len(ix.nearby)))
	for kind, set := range []HotSet{ix.hot, ix.nearby} {
		for _, e := range set {
			put(int64(kind*len(names) + fileID(e.File)))
			put(e.Page)
			put(e.Count)
		}
	}
	return out
}

func rawDigest(f File) []byte {
	raw, _ := hex.DecodeString(f.Digest.Encoded()) // checked with the config
	return raw
}

// indexDecoder reads an index. After its first error it returns zeros, so its
// callers look at err once, at the end.
type indexDecoder struct {
	data []byte
	err  error
	ix   index
}

// decodeIndex checks everything that the rest of the package relies on.
func decodeIndex(data []byte, m *Manifest) (*index, error) {
	d, names := &indexDecoder{data: data}, m.Template.FileNames()
	if !bytes.Equal(d.bytes(len(indexMagic)+1), append([]byte(indexMagic), byte(m.Template.FormatVersion))) {
		return nil, corruptf("it is not an index")
	}
	for _, name := range names {
		if !bytes.Equal(d.bytes(sha256.Size), rawDigest(m.Template.Files[name])) {
			d.failf("it is for another build's %s than %s", name, m.Template.Files[name].Digest)
		}
	}
	d.packs(m)
	room := int64(maxExtents)
	for id, name := range names {
		d.ix.files[id] = d.extents(name, m.Template.Files[name], room)
		room -= int64(len(d.ix.files[id]))
	}
	d.hotSet(m.Template)
	if len(d.data) > 0 {
		d.failf("%d bytes follow its end", len(d.data))
	}
	if d.err != nil {
		return nil, d.err
	}
	return &d.ix, nil
}

func (d *indexDecoder) packs(m *Manifest) {
	packs := int(d.number("the number of packs", int64(len(m.packs)), int64(len(m.packs))))
	for p := 0; p < packs && d.err == nil; p++ {
		d.ix.addPack(d.number("a pack's flags", 0, 1) == 1)
		for range d.count("frames", maxFrames-int64(len(d.ix.frames))) {
			pages := d.number("a frame's page count", 1, maxFramePages)
			d.ix.addFrame([sha256.Size]byte{}, uint32(d.number("a frame's size", 1, maxFrameSize)), uint16(pages))
		}
		d.fail(checkLimit("the number of stored pages", int64(d.ix.slots()), maxSlots))
		if entry := d.ix.packs[p]; entry.first == entry.end || d.ix.frames[entry.end-1].end() != m.packs[p].Size {
			d.failf("its frames do not add up to pack %s", m.packs[p].Digest)
		} else if first, end := d.ix.packSlots(p); int64(end-first)*hashSize != m.hashes[p].Size {
			d.failf("the hashes of pack %s are not one a page", m.packs[p].Digest)
		}
	}
	for i := range d.ix.frames {
		copy(d.ix.frames[i].sum[:], d.bytes(sha256.Size))
	}
}

func (d *indexDecoder) extents(name string, file File, room int64) []extent {
	extents := make([]extent, d.count("extents", room))
	var page, slot, data int64
	pages, slots := pagesIn(file.Size), int64(d.ix.slots())
	for i := range extents {
		page += d.number("the gap before an extent", 0, pages-page)
		count := d.number("an extent's length", 1, pages-page)
		extents[i] = extent{page: uint32(page), count: uint32(count)}
		page, data = page+count, data+count*PageSize
	}
	for i := range extents {
		zigzag := d.number("an extent's slot", 0, 2*maxSlots)
		slot += zigzag>>1 ^ -(zigzag & 1)
		if slot < 0 || slot+int64(extents[i].count) > slots {
			d.failf("an extent of %s lies outside the packs", name)
		}
		extents[i].slot = uint32(slot)
		slot += int64(extents[i].count)
	}
	if data != file.Data {
		d.failf("it gives %s %d bytes of data, and the config %d", name, data, file.Data)
	}
	return extents
}

func (d *indexDecoder) hotSet(config *Config) {
	sets := []*HotSet{&d.ix.hot, &d.ix.nearby}
	files := int64(len(config.FileNames()))
	var total int64
	for range d.count("hot extents", maxHotExtents) {
		code := d.number("a hot extent's file", 0, 2*files-1)
		set, name := sets[code/files], fileNames[code%files]
		pages := pagesIn(config.Files[name].Size)
		page := d.number("a hot extent's page", 0, pages)
		count := d.number("a hot extent's length", 1, pages-page)
		*set, total = append(*set, Extent{name, page, count}), total+count
	}
	d.fail(checkLimit("the number of hot pages", total, maxDataPages))
}

// count reads the length of a list, which must fit the bytes that are left, so
// that a short index cannot ask for much memory.
func (d *indexDecoder) count(what string, limit int64) int64 {
	n := d.number("the length of a list", 0, int64(len(d.data))/2)
	if d.fail(checkLimit("the number of "+what, n, limit)); d.err != nil {
		return 0
	}
	return n
}

func (d *indexDecoder) number(what string, least, most int64) int64 {
	if d.err != nil {
		return 0
	}
	n, size := binary.Uvarint(d.data)
	if size <= 0 {
		d.failf("it is truncated")
		return 0
	}
	if n < uint64(least) || n > uint64(most) {
		d.failf("%s is %d, outside %d to %d", what, n, least, most)
		return 0
	}
	d.data = d.data[size:]
	return int64(n)
}

func (d *indexDecoder) bytes(n int) []byte {
	if len(d.data) < n {
		d.failf("it is truncated")
		return nil
	}
	b := d.data[:n]
	d.data = d.data[n:]
	return b
}

func (d *indexDecoder) failf(format string, args ...any) {
	if d.err == nil {
		d.err = corruptf(format, args...)
	}
}

func (d *indexDecoder) fail(err error) { d.err = cmp.Or(d.err, err) }

func compressIndex(data []byte) ([]byte, error) {
	if err := checkLimit("the index's size", len(data), maxIndexSize); err != nil {
		return nil, err
	}
	enc, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<20))
	if err != nil {
		return nil, err
	}
	return enc.EncodeAll(data, nil), nil
}

func decompressIndex(stored []byte) ([]byte, error) {
	dec, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxIndexSize))
	if err != nil {
		return nil, err
	}
	defer dec.Close()
	data, err := dec.DecodeAll(stored, nil)
	if errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return nil, fmt.Errorf("%w: the index decodes to more than the limit of %d bytes", ErrLimit, maxIndexSize)
	}
	if err != nil {
		return nil, corruptf("%v", err)
	}
	return data, nil
}
