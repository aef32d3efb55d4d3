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
	"strings"
)

// maxExtracted bounds the kernel and modules taken from one package or image.
const maxExtracted = 8 << 30

// extraction writes plain files, and never a link, so no name leads out of dir.
type extraction struct {
	dir   string
	total int64
}

func (e *extraction) fromTar(ctx context.Context, r io.Reader) error {
	for archive := tar.NewReader(r); ctx.Err() == nil; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if name := path.Clean("/" + header.Name)[1:]; header.Typeflag == tar.TypeReg && isWanted(name) {
			if err := e.write(name, header.Size, archive); err != nil {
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
