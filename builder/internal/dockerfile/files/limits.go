package files

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs"
)

// limitedTar reads an archive that rootfs has not seen yet, within rootfs's
// limits, and stops when ctx ends.
type limitedTar struct {
	ctx               context.Context
	stream            io.Reader
	tar               *tar.Reader
	entries           int
	streamed, content int64
}

// openTar takes an archive that may be compressed.
func openTar(ctx context.Context, r io.Reader) (*limitedTar, error) {
	plain, err := decompress.Reader(r)
	if err != nil {
		return nil, err
	}
	t := &limitedTar{ctx: ctx}
	t.stream = readerFunc(func(p []byte) (int, error) {
		if err := t.check(); err != nil {
			return 0, err
		}
		n, err := plain.Read(p)
		t.streamed += int64(n)
		return n, err
	})
	t.tar = tar.NewReader(t.stream)
	return t, nil
}

func (t *limitedTar) check() error {
	switch {
	case t.entries > rootfs.MaxEntries:
		return fmt.Errorf("it is %w of %d entries", rootfs.ErrLimit, rootfs.MaxEntries)
	case max(t.streamed, t.content) > rootfs.MaxUnpacked:
		return fmt.Errorf("it is %w of %s unpacked", rootfs.ErrLimit, units.FormatSize(rootfs.MaxUnpacked))
	}
	return t.ctx.Err()
}

// Next refuses a bomb on its header's word.
func (t *limitedTar) Next() (*tar.Header, error) {
	header, err := t.tar.Next()
	if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
		return nil, err
	}
	if max(len(header.Name), len(header.Linkname)) > rootfs.MaxPath {
		return nil, fmt.Errorf("%.300q: its path is %w of %d bytes", header.Name, rootfs.ErrLimit, rootfs.MaxPath)
	}
	t.entries, t.content = t.entries+1, t.content+min(portable(header).Size, rootfs.MaxUnpacked+1)
	return header, t.check()
}

// Read checks too, since a sparse file's holes do not come from the stream.
func (t *limitedTar) Read(p []byte) (int, error) {
	if err := t.check(); err != nil {
		return 0, err
	}
	return t.tar.Read(p)
}

// drain reads what follows the last entry. A wrong digest is reported only there.
func (t *limitedTar) drain() error {
	_, err := io.Copy(io.Discard, t.stream)
	return err
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
