package snapshotfmt

import (
	"context"
	"crypto/sha256"
	"runtime"
	"slices"

	"github.com/klauspost/compress/zstd"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

const (
	// framePages of 256 store a Debian root in 2.6% less than 64 do. A miss
	// reads about that much in any case, since its cost is the round trip.
	framePages = 256
	// mostWorkers bounds the heap on a large machine.
	mostWorkers = 16
	// packSize is where a pack is closed, unless that would make more than
	// plannedPacks of them. The rest of maxPacks is room for later builds.
	packSize     = 24 << 20
	plannedPacks = 96
	// packBuffers is the pack being filled and those being stored.
	packBuffers = 3
)

// packWriter compresses pages on every core, and gathers the frames into packs
// in order, so that the same input always gives the same bytes.
type packWriter struct {
	plan       *plan
	ix         *index
	sink       Sink
	progress   func(done, total int64)
	leastSize  int64
	framePages int

	group   *errgroup.Group
	buffers chan []byte
	layers  [maxPacks][2]ocispec.Descriptor // each pack and its hashes

	pack, hashes      []byte // being filled
	packsLeft         int
	pagesDone, pages  int64
	compressedWritten int64
}

// frameJob is one frame on its way from the files to a pack.
type frameJob struct {
	ids         []uint32
	endOfStream bool
	data        []byte
	sum         [sha256.Size]byte
	done        chan struct{}
}

func newFrameEncoder() (*zstd.Encoder, error) {
	return zstd.NewWriter(nil, zstd.WithEncoderConcurrency(min(runtime.GOMAXPROCS(0), mostWorkers)), zstd.WithEncoderCRC(false),
		zstd.WithWindowSize(framePages*PageSize))
}

// write stores the streams as new packs, and gives their contents slots.
func (w *packWriter) write(ctx context.Context, streams [][]uint32) error {
	workers := min(runtime.GOMAXPROCS(0), mostWorkers)
	enc, err := newFrameEncoder()
	if err != nil {
		return err
	}
	for _, stream := range streams {
		w.pages += int64(len(stream))
	}
	// The end of each stream closes a pack early.
	w.packsLeft = min(plannedPacks, maxPacks-len(w.ix.packs)) - len(streams)
	w.buffers = make(chan []byte, packBuffers)
	for range packBuffers {
		w.buffers <- nil
	}

	window := 4 * workers
	idle, todo, ordered := make(chan *frameJob, window), make(chan *frameJob, window), make(chan *frameJob, window)
	for range window {
		idle <- &frameJob{done: make(chan struct{}, 1)}
	}
	w.group, ctx = errgroup.WithContext(ctx)
	w.group.Go(func() error { return w.cutFrames(ctx, streams, idle, todo, ordered) })
	for range readersPerCore * workers { // they take turns at the encoders
		w.group.Go(func() error { return w.compress(enc, todo) })
	}
	w.group.Go(func() error { return w.gather(ctx, ordered, idle) })
	return w.group.Wait()
}

func (w *packWriter) cutFrames(ctx context.Context, streams [][]uint32, idle <-chan *frameJob, todo, ordered chan<- *frameJob) error {
	defer close(todo)
	defer close(ordered)
	for _, stream := range streams {
		left := len(stream)
		for ids := range slices.Chunk(stream, w.framePages) {
			job, err := receive(ctx, idle)
			if err != nil {
				return err
			}
			left -= len(ids)
			job.ids, job.endOfStream = ids, left == 0
			todo <- job
			ordered <- job
		}
	}
	return nil
}

func (w *packWriter) compress(enc *zstd.Encoder, todo <-chan *frameJob) error {
	buf := make([]byte, framePages*PageSize)
	for job := range todo {
		pages := buf[:len(job.ids)*PageSize]
		if err := w.plan.read(job.ids, pages); err != nil {
			return err
		}
		job.data = enc.EncodeAll(pages, job.data[:0])
		job.sum = sha256.Sum256(job.data)
		job.done <- struct{}{}
	}
	return nil
}

func (w *packWriter) gather(ctx context.Context, ordered <-chan *frameJob, idle chan<- *frameJob) error {
	for job := range ordered {
		if _, err := receive(ctx, job.done); err != nil {
			return err
		}
		if len(w.pack) == 0 {
			if err := w.openPack(ctx); err != nil {
				return err
			}
		}
		w.add(job)
		if job.endOfStream {
			w.closePack(ctx)
		} else if w.packsLeft > 0 && int64(len(w.pack)) >= w.targetSize() {
			w.packsLeft--
			w.closePack(ctx)
		}
		idle <- job
	}
	return nil
}

// targetSize shares what is still to come, at the ratio seen so far, among the
// packs that are left.
func (w *packWriter) targetSize() int64 {
	toCome := int64(len(w.pack)) + (w.pages-w.pagesDone)*(w.compressedWritten/max(1, w.pagesDone))
	return max(w.leastSize, toCome/int64(w.packsLeft+1))
}

func (w *packWriter) openPack(ctx context.Context) (err error) {
	if w.pack, err = receive(ctx, w.buffers); err != nil {
		return err
	}
	if size := min(w.targetSize(), (w.pages-w.pagesDone)*PageSize); int64(cap(w.pack)) < size {
		w.pack = make([]byte, 0, size+size/16)
	}
	w.hashes = nil
	w.ix.addPack(false)
	return nil
}

func (w *packWriter) add(job *frameJob) {
	slot := w.ix.addFrame(job.sum, uint32(len(job.data)), uint16(len(job.ids)))
	w.pack = append(w.pack, job.data...)
	for i, id := range job.ids {
		w.plan.contents[id].slot = slot + uint32(i)
		hash := w.plan.hash(id)
		w.hashes = append(w.hashes, hash[:]...)
	}
	w.pagesDone += int64(len(job.ids))
	w.compressedWritten += int64(len(job.data))
	if w.progress != nil {
		w.progress(w.pagesDone*PageSize, w.pages*PageSize)
	}
}

func (w *packWriter) closePack(ctx context.Context) {
	pack, hashes, layers := w.pack, w.hashes, &w.layers[len(w.ix.packs)-1]
	w.pack = nil
	w.group.Go(func() (err error) {
		if layers[0], err = putBlob(ctx, w.sink, MediaTypePack, pack); err != nil {
			return err
		}
		w.buffers <- pack[:0]
		layers[1], err = putBlob(ctx, w.sink, MediaTypeHashes, hashes)
		return err
	})
}

func receive[T any](ctx context.Context, from <-chan T) (value T, err error) {
	select {
	case value = <-from:
	case <-ctx.Done():
	}
	return value, ctx.Err()
}
