package files

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/rootfs"
)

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
	archive, err := openTar(ctx, raw)
	var first *tar.Header
	if err == nil {
		first, err = archive.Next()
	}
	if err == nil {
		err = w.extract(archive, first, dest)
	} else if !errors.Is(err, rootfs.ErrLimit) && !errors.Is(err, decompress.ErrWindow) {
		return false, ctx.Err() // not an archive, so it is copied as it is
	}
	if err != nil {
		return true, fmt.Errorf("unpacking %s: %w", source.Name[1:], err)
	}
	if _, err := io.Copy(io.Discard, raw); err != nil {
		return true, err
	}
	return true, entry.expect(digester.Digest().Encoded())
}

func (w *Writer) extract(archive *limitedTar, header *tar.Header, dest string) error {
	defer func(chmod Chmod, dirMode int64) { w.chmod, w.dirMode, w.extracting = chmod, dirMode, false }(w.chmod, w.dirMode)
	w.chmod, w.dirMode, w.extracting = nil, 0o755, true
	dir, err := w.MkdirAll(dest)
	for err == nil {
		if err := w.extractFile(archive, header, dir); err != nil {
			return err
		}
		if header, err = archive.Next(); errors.Is(err, io.EOF) {
			return nil
		}
	}
	return err
}

func (w *Writer) extractFile(archive io.Reader, header *tar.Header, dir string) error {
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
