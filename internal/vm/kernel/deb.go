package kernel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
)

const debMagic = "!<arch>\n"

// extractDeb writes the kernel and modules of a Debian package under dir.
func extractDeb(ctx context.Context, deb, dir string) error {
	f, err := os.Open(deb)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := debData(f)
	if err == nil {
		err = (&extraction{dir: dir}).fromTar(ctx, data)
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
			return decompress.Reader(io.NewSectionReader(r, offset, int64(size)))
		}
		offset += int64(size + size%2)
	}
}
