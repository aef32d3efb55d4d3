package archive

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"path"
	"time"
)

// OneFile returns a tar that, unpacked in dir, makes the file name. content has size bytes.
func OneFile(name string, perm fs.FileMode, size int64, content io.Reader) (dir string, archive io.Reader, err error) {
	dir, base := path.Split(name)
	if base == "" || base == "." || base == ".." {
		return "", nil, fmt.Errorf("%q names a directory, not a file", name)
	}
	var head bytes.Buffer
	if err := tar.NewWriter(&head).WriteHeader(&tar.Header{Name: base, Size: size, Mode: int64(perm.Perm()), ModTime: time.Now()}); err != nil {
		return "", nil, err
	}
	const block = 512
	end := bytes.NewReader(make([]byte, -size&(block-1)+2*block))
	return cmp.Or(dir, "./"), io.MultiReader(&head, content, end), nil
}
