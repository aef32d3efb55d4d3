package kernel

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

func (l *loader) fromSource(ctx context.Context, source string) (*Kernel, error) {
	path, err := filepath.Abs(source)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	switch {
	case err == nil:
	// Without a tag or a transport it is a mistyped file name, not a reason to ask a registry.
	case strings.Contains(source, ":") && !strings.HasPrefix(source, "/") && !strings.HasPrefix(source, "."):
		return l.fromImage(ctx, source)
	case errors.Is(err, fs.ErrNotExist):
		return nil, errors.New("no such file (an OCI image needs its tag, as in NAME:TAG or oci:DIR)")
	default:
		return nil, err
	}
	if filepath.Base(path) == imageFile {
		if k, err := readEntry(filepath.Dir(path)); err == nil {
			return k, nil
		}
	}
	found := packed{path, []string{filepath.Dir(path), filepath.Dir(filepath.Dir(path)), "/"}}
	if info.IsDir() {
		if found, err = findIn(path); err != nil {
			return nil, err
		}
	}
	return l.cached(ctx, found.identity(), func(tmp string) (packed, error) {
		l.log.Info("unpacking the kernel in " + source)
		if magic, _ := textfile.Head(found.image, int64(len(debMagic))); string(magic) != debMagic { // unpack reports an unreadable file
			return found, nil
		}
		if err := extractDeb(ctx, found.image, tmp); err != nil {
			return packed{}, err
		}
		return findIn(tmp)
	})
}

// identity changes when the image does, or when modules are installed for it.
func (p packed) identity() string {
	id := Stamp(p.image)
	for _, dir := range p.moduleParents() {
		id += Stamp(dir)
	}
	return id
}

// Stamp changes when the file at path is replaced.
func Stamp(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return ""
	}
	return fmt.Sprintln(path, info.Size(), info.ModTime().UnixNano())
}

// isImageName reports whether distributions give kernels such a path in a tree.
func isImageName(path string) bool {
	dir, name := filepath.Split(path)
	for _, prefix := range []string{"vmlinuz", "vmlinux", "bzImage", "Image"} {
		if strings.HasPrefix(name, prefix) && !strings.HasSuffix(name, ".h") {
			inModules, _ := filepath.Match("lib/modules/*/", strings.TrimPrefix(dir, "usr/"))
			return dir == "" || dir == "boot/" || inModules
		}
	}
	return path == "kernel" // LinuxKit
}

// findIn finds the one kernel in a tree.
func findIn(root string) (packed, error) {
	for _, pattern := range []string{"boot/*", "*", "usr/lib/modules/*/*", "lib/modules/*/*"} {
		var images []string
		names, _ := filepath.Glob(filepath.Join(globEscape(root), pattern))
		for _, path := range names {
			name, _ := filepath.Rel(root, path)
			if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && isImageName(name) {
				images = append(images, name)
			}
		}
		if len(images) > 1 {
			return packed{}, fmt.Errorf("it holds several kernels (%s): give one alone", strings.Join(images, ", "))
		}
		if len(images) == 1 {
			return packed{filepath.Join(root, images[0]), []string{root}}, nil
		}
	}
	return packed{}, errors.New("it holds no boot/vmlinuz or vmlinux (a meta-package only depends on the package that does)")
}

func globEscape(path string) string {
	return strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace(path)
}
