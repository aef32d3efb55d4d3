package snapshotfmt

import (
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
)

// decodeSlack lets the decoder take its fast path, which writes a little past
// the end of what it decodes.
const decodeSlack = 64

type frameBuffers struct{ stored, pages []byte }

func (b *frameBuffers) storedBuffer(size int64) []byte {
	b.stored = slices.Grow(b.stored[:0], int(size))
	return b.stored[:size]
}

func (b *frameBuffers) pageBuffer(f *frame) []byte {
	size := int(f.pages) * PageSize
	b.pages = slices.Grow(b.pages[:0], size+decodeSlack)
	return b.pages[:size]
}

// enqueue has frames transferred. An index may call for half a million requests
// at once, so those that wait have no goroutine. The caller holds mu.
func (u *Unpacker) enqueue(frames []int) {
	if u.workers == mostRequests {
		u.queue = append(u.queue, frames)
		return
	}
	u.workers++
	u.running.Go(func() {
		for ; frames != nil; frames = u.dequeue() {
			u.runTransfer(frames)
		}
	})
}

// dequeue returns a worker's next frames, or nil if it is to end.
func (u *Unpacker) dequeue() (frames []int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.queue) == 0 {
		u.workers--
		return nil
	}
	frames, u.queue = u.queue[0], u.queue[1:]
	return frames
}

// runTransfer writes out and finishes the given frames, which are ascending and
// either all local or all in one pack.
func (u *Unpacker) runTransfer(frames []int) {
	buffers := u.buffers.Get().(*frameBuffers)
	defer u.buffers.Put(buffers)

	read := u.readLocal
	if u.isRemote[frames[0]] {
		r := &packReader{u: u, end: u.ix.frames[frames[len(frames)-1]].end()}
		defer r.close()
		read = r.read
	}
	var err error
	for _, frame := range frames {
		if err == nil {
			err = u.ctx.Err()
		}
		if err == nil {
			if err = read(frame, buffers); err == nil {
				err = u.write(frame, buffers.pages[:cap(buffers.pages)])
			}
		}
		u.finish(frame, err)
	}
}

// packReader reads ascending frames of a pack, up to end, in one request.
type packReader struct {
	u           *Unpacker
	body        io.ReadCloser
	offset, end int64
}

func (r *packReader) read(frame int, buffers *frameBuffers) error {
	f := &r.u.ix.frames[frame]
	err := r.readStored(f, buffers)
	if err == nil {
		err = r.u.decode(f, buffers)
	}
	if err != nil {
		return fmt.Errorf("reading pack %s at byte %d: %w", r.u.template.Manifest.packs[f.pack].Digest, f.offset, err)
	}
	return nil
}

func (r *packReader) readStored(f *frame, buffers *frameBuffers) error {
	if r.body == nil {
		t := r.u.template
		body, err := t.source.ReadBlob(r.u.ctx, t.Manifest.packs[f.pack].Digest, f.offset, r.end-f.offset)
		if err != nil {
			return err
		}
		r.body, r.offset = body, f.offset
	}
	for r.offset < f.offset {
		gap := buffers.storedBuffer(min(f.offset-r.offset, 64<<10))
		if err := readFull(r.body, gap); err != nil {
			return err
		}
		r.offset += int64(len(gap))
	}
	r.offset = f.end()
	return readFull(r.body, buffers.storedBuffer(int64(f.size)))
}

func (r *packReader) close() {
	if r.body != nil {
		r.body.Close()
	}
}

// decode verifies a frame before the decompressor sees it.
func (u *Unpacker) decode(f *frame, buffers *frameBuffers) error {
	stored, pages := buffers.stored[:f.size], buffers.pageBuffer(f)
	if sha256.Sum256(stored) != f.sum {
		return corruptf("the frame there does not match its digest")
	}
	decoded, err := u.decoder.DecodeAll(stored, pages[:0])
	if err != nil {
		return corruptf("the frame there does not decode: %v", err)
	}
	if len(decoded) != len(pages) {
		return corruptf("the frame there holds %d bytes, not %d", len(decoded), len(pages))
	}
	if &decoded[0] != &pages[0] {
		copy(pages, decoded)
	}
	return nil
}

// readLocal gathers the wanted pages of a frame from files that the host has.
func (u *Unpacker) readLocal(frame int, buffers *frameBuffers) error {
	f := &u.ix.frames[frame]
	pages, places := buffers.pageBuffer(f), u.local[f.slot:]
	for _, pc := range u.piecesOf(frame) {
		for first, end := uint32(pc.start), uint32(pc.start+pc.count); first < end; {
			place, n := places[first], uint32(1)
			for first+n < end && places[first+n] == (localPage{place.file, place.page + n}) {
				n++
			}
			from := u.locals[place.file-1]
			if err := readPages(from.File, from.size, int64(place.page), pages[first*PageSize:(first+n)*PageSize]); err != nil {
				return err
			}
			first += n
		}
	}
	return nil
}

// write puts a frame's pages everywhere that they belong, and then says so in
// the journal.
func (u *Unpacker) write(frame int, pages []byte) error {
	for _, pc := range u.piecesOf(frame) {
		offset := int64(pc.page) * PageSize
		size := min(int64(pc.count)*PageSize, u.template.Config.Files[fileNames[pc.file]].Size-offset)
		if _, err := u.files[pc.file].WriteAt(pages[int(pc.start)*PageSize:][:size], offset); err != nil {
			return err
		}
	}
	if u.opts.Journal != nil {
		if _, err := u.opts.Journal.WriteAt([]byte{1}, int64(frame)); err != nil {
			return fmt.Errorf("writing the journal: %w", err)
		}
	}
	return nil
}
