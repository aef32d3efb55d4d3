package kernel

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
)

const debMagic = "!<arch>\n"

// maxExtracted bounds the kernel and modules taken from one package or image.
const maxExtracted = 8 << 30

// extractDeb writes the kernel and modules of a Debian package under dir.
func extractDeb(ctx context.Context, deb, dir string) error {
	f, err := os.Open(deb)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := debData(f)
	if err == nil {
		err = extractTar(ctx, data, dir)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", filepath.Base(deb), err)
	}
	return nil
}

// debData returns the tar of a package's files, a member of an ar archive.
func debData(r io.ReaderAt) (io.Reader, error) {
	var header [60]byte
	for offset := int64(len(debMagic)); ; {
		if _, err := r.ReadAt(header[:], offset); err != nil {
			return nil, errors.New("the package is cut short, or has no data.tar")
		}
		size, err := strconv.ParseUint(strings.TrimSpace(string(header[48:58])), 10, 63)
		if err != nil {
			return nil, errors.New("the package is damaged")
		}
		offset += int64(len(header))
		if strings.HasPrefix(string(header[:16]), "data.tar") {
			return decompress(io.NewSectionReader(r, offset, int64(size)))
		}
		offset += int64(size + size%2)
	}
}

func extractTar(ctx context.Context, r io.Reader, dir string) error {
	out := extraction{dir: dir}
	for archive := tar.NewReader(r); ctx.Err() == nil; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if name := path.Clean("/" + header.Name)[1:]; header.Typeflag == tar.TypeReg && isWanted(name) {
			if err := out.write(name, header.Size, archive); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

func isWanted(name string) bool {
	inModules := strings.HasPrefix(strings.TrimPrefix(name, "usr/"), "lib/modules/")
	return isImageName(name) || inModules && (moduleName(name) != "" || path.Base(name) == "modules.builtin")
}

// extraction writes plain files, and never a link, so no name leads out of dir.
type extraction struct {
	dir   string
	total int64
}

func (e *extraction) write(name string, size int64, r io.Reader) error {
	if e.total += max(size, 4096); size > maxFile || e.total > maxExtracted {
		return fmt.Errorf("%s is over the limit of %d MiB a file and %d GiB in all", name, maxFile>>20, maxExtracted>>30)
	}
	target := filepath.Join(e.dir, name)
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	f, err := os.Create(target)
	if err != nil {
		return err
	}
	_, err = io.CopyN(f, r, size)
	return cmp.Or(err, f.Close())
}
