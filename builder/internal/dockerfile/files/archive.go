package files

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/ulikunitz/xz"

	"github.com/sbxkit/sbxkit/rootfs"
)

// Decompress returns the content of r, which may be plain, gzip, bzip2, xz or
// zstd. Closing the result leaves r open.
func Decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	magic, _ := buffered.Peek(6) // a short file is plain; a read error comes again
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("BZh")):
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		plain, err := xz.NewReader(buffered)
		return io.NopCloser(plain), err
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		plain, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(256<<20))
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

// unpack extracts source into dest and returns true, if it is a tar archive.
// As in Docker, its content decides that, and not its name.
func (w *Writer) unpack(ctx context.Context, source Source, dest string) (bool, error) {
	entry := source.Entries[0]
	if entry.Typeflag != tar.TypeReg {
		return false, nil
	}
	file, err := source.Open(entry.Path)
	if err != nil {
		return false, err
	}
	defer file.Close()
	digester := digest.SHA256.Digester()
	raw := io.TeeReader(file, digester.Hash())
	plain, err := Decompress(raw)
	if err != nil {
		return false, nil // not an archive, so it is copied as it is
	}
	defer plain.Close()
	archive := tar.NewReader(plain)
	first, err := archive.Next()
	if err != nil {
		return false, nil // as above
	}
	if err := w.extract(ctx, archive, first, dest); err != nil {
		return true, fmt.Errorf("unpacking %s: %w", source.Name[1:], err)
	}
	if _, err := io.Copy(io.Discard, raw); err != nil {
		return true, err
	}
	return true, entry.expect(digester.Digest().Encoded())
}

func (w *Writer) extract(ctx context.Context, archive *tar.Reader, header *tar.Header, dest string) error {
	dir, err := w.MkdirAll(dest)
	for count := 0; err == nil; count++ {
		if count == rootfs.MaxFiles {
			return fmt.Errorf("it holds more than %d files", rootfs.MaxFiles)
		}
		if err := errors.Join(ctx.Err(), w.extractFile(archive, header, dir)); err != nil {
			return err
		}
		if header, err = archive.Next(); errors.Is(err, io.EOF) {
			return nil
		}
	}
	return err
}

func (w *Writer) extractFile(archive *tar.Reader, header *tar.Header, dir string) error {
	target := path.Join(dir, path.Clean("/"+header.Name))
	if target == dir || header.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	info := Info{Header: portable(header)}
	if info.Typeflag == tar.TypeLink {
		linked := path.Join(dir, path.Clean("/"+header.Linkname))
		parent, err := Resolve(w, path.Dir(linked))
		if err != nil {
			return err
		}
		info.Linkname = path.Join(parent, path.Base(linked))[1:]
	}
	if _, err := w.put(target, info); err != nil {
		return err
	}
	_, err := io.CopyN(w.tar, archive, info.Size)
	return err
}
