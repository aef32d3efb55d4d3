package rootfs

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
)

const chunkSize = 256 << 10

// readLayer calls read with the layer's tar. Fetching (with its digest check),
// inflating and read each have a goroutine, so inflating sets the pace.
func readLayer(ctx context.Context, layer Layer, read func(io.Reader) error) error {
	source, err := layer.Open()
	if err != nil {
		return err
	}
	defer source.Close()
	blob := readAhead(ctx, source, 8)
	defer blob.stop()

	inflater, err := inflate(bufio.NewReaderSize(blob, 64<<10))
	if err == nil {
		archive := readAhead(ctx, inflater, 32)
		err = read(archive)
		archive.stop()
	}
	if err == nil || errors.Is(err, ErrLimit) {
		return err
	}
	// Damage shows first as a bad archive. The digest, checked at the blob's
	// end, names the real cause.
	if _, cause := io.Copy(io.Discard, io.LimitReader(blob, MaxUnpacked)); cause != nil {
		return cause
	}
	return err
}

func inflate(r *bufio.Reader) (io.Reader, error) {
	switch format := decompress.Peek(r); format {
	case decompress.None, decompress.Gzip, decompress.Zstd:
		return decompress.Reader(r)
	default:
		return nil, fmt.Errorf("it is compressed with %s: a layer must be gzip, zstd or a plain tar", format)
	}
}

// aheadReader reads from its source in a goroutine.
type aheadReader struct {
	ctx     context.Context
	cancel  context.CancelFunc
	full    chan []byte // closed when the goroutine ends
	empty   chan []byte
	err     error // why it ended
	chunk   []byte
	pending []byte // the unread end of chunk
}

// readAhead keeps up to the given number of chunks of r ready.
func readAhead(ctx context.Context, r io.Reader, chunks int) *aheadReader {
	a := &aheadReader{full: make(chan []byte, chunks), empty: make(chan []byte, chunks)}
	a.ctx, a.cancel = context.WithCancel(ctx)
	go func() {
		defer close(a.full)
		for made := 0; a.err == nil; {
			if len(a.empty) == 0 && made < chunks {
				a.full <- a.fill(r, make([]byte, chunkSize))
				made++
				continue
			}
			select {
			case chunk := <-a.empty:
				a.full <- a.fill(r, chunk[:chunkSize])
			case <-a.ctx.Done():
				a.err = a.ctx.Err()
			}
		}
	}()
	return a
}

// fill is not io.ReadFull, which would hide a source's own io.ErrUnexpectedEOF.
func (a *aheadReader) fill(r io.Reader, chunk []byte) []byte {
	n := 0
	for a.err = a.ctx.Err(); n < len(chunk) && a.err == nil; {
		var read int
		read, a.err = r.Read(chunk[n:])
		n += read
	}
	return chunk[:n]
}

func (a *aheadReader) Read(p []byte) (int, error) {
	for len(a.pending) == 0 {
		if a.chunk != nil {
			a.empty <- a.chunk
		}
		if a.chunk = <-a.full; a.chunk == nil {
			return 0, a.err
		}
		a.pending = a.chunk
	}
	n := copy(p, a.pending)
	a.pending = a.pending[n:]
	return n, nil
}

// stop returns once the source is no longer being read.
func (a *aheadReader) stop() {
	a.cancel()
	for range a.full {
		continue
	}
}

// watchedReader tells watch of every read, and fails when it does.
type watchedReader struct {
	io.Reader
	watch func(p []byte) error
}

func (r watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if refusal := r.watch(p[:n]); refusal != nil {
		return 0, refusal
	}
	return n, err
}
