package files

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"path"
)

// maxAccountFile is the largest passwd or group file that an outline keeps.
const maxAccountFile = 4 << 20

// Outline copies a layer without the content of its files, but for passwd and
// group. That is all COPY needs to know of its destination, and loading it
// takes milliseconds where inflating the layer takes seconds.
func Outline(ctx context.Context, w io.Writer, layer io.Reader) error {
	in, err := openTar(ctx, layer)
	if err != nil {
		return err
	}
	for out := tar.NewWriter(w); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return errors.Join(in.drain(), out.Close())
		} else if err != nil {
			return err
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		kept := portable(header)
		kept.Name = header.Name
		if base := path.Base(kept.Name); base != "passwd" && base != "group" || kept.Size > maxAccountFile {
			kept.Size = 0
		}
		if err := out.WriteHeader(&kept); err != nil {
			return err
		}
		if _, err := io.CopyN(out, in, kept.Size); err != nil {
			return err
		}
	}
}
