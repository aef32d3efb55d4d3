package rootfs

import (
	"bufio"
	"cmp"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

const (
	dpkgStatus = "/var/lib/dpkg/status"
	// maxDpkgStatus is ten times that of a machine with a desktop on it.
	maxDpkgStatus = 32 << 20
)

// File is one name in the flattened image.
type File struct {
	Path   string      `json:"path"` // absolute
	Mode   fs.FileMode `json:"mode"`
	UID    uint32      `json:"uid"`
	GID    uint32      `json:"gid"`
	Size   int64       `json:"size,omitempty"`
	Digest string      `json:"digest,omitempty"` // of a regular file: sha256:HEX
	Link   string      `json:"link,omitempty"`   // a symlink's target
}

// Package is an installed Debian package.
type Package struct {
	Name    string `json:"name"`
	Arch    string `json:"arch"`
	Version string `json:"version"`
}

func (f *flattener) files() ([]File, error) {
	files := make([]File, 0, f.used.files)
	room := MaxMetadata // whole paths can take far more than the names did
	var walk func(dir *ext4.Node, prefix string)
	walk = func(dir *ext4.Node, prefix string) {
		for name, n := range dir.Children {
			if room -= len(prefix) + len(name); room < 0 {
				return
			}
			file := File{Path: prefix + "/" + name, Mode: n.Mode, UID: n.UID, GID: n.GID, Size: n.Content.Size(), Link: n.Target}
			if sum, ok := f.digests[n]; ok {
				file.Digest = "sha256:" + hex.EncodeToString(sum[:])
			}
			files = append(files, file)
			walk(n, file.Path)
		}
	}
	if walk(f.root, ""); room < 0 {
		return nil, fmt.Errorf("the image's paths are %w of %s in all", ErrLimit, units.FormatSize(MaxMetadata))
	}
	slices.SortFunc(files, func(a, b File) int { return cmp.Compare(a.Path, b.Path) })
	return files, nil
}

// packages reads dpkg's status file, and the directory of one file to a package
// that distroless images have. A list that cannot be read is worth only a warning.
func (f *flattener) packages() []Package {
	tree := &Tree{root: f.root, store: f.store}
	names := []string{dpkgStatus}
	if dir, err := tree.find("readdir", dpkgStatus+".d", resolve); err == nil {
		for _, name := range slices.Sorted(maps.Keys(dir.node().Children)) {
			names = append(names, dpkgStatus+".d/"+name)
		}
	}
	var packages []Package
	room := int64(maxDpkgStatus)
	for _, name := range names {
		t, err := tree.find("open", name, resolve)
		if err != nil {
			continue
		}
		if room -= t.node().Content.Size(); room < 0 {
			f.warn(fmt.Sprintf("not listing packages: %q is too large", name))
			return nil
		}
		status, err := f.store.Open(t.node().Content)
		if err == nil {
			packages, err = appendPackages(packages, status)
		}
		if err != nil {
			f.warn(fmt.Sprintf("not listing packages: reading %q: %v", name, err))
			return nil
		}
	}
	slices.SortFunc(packages, func(a, b Package) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Arch, b.Arch), cmp.Compare(a.Version, b.Version))
	})
	return slices.Compact(packages)
}

func appendPackages(packages []Package, status io.Reader) ([]Package, error) {
	lines := bufio.NewScanner(io.MultiReader(status, strings.NewReader("\n\n")))
	lines.Buffer(nil, 1<<20)
	var p Package
	removed := false
	for lines.Scan() {
		field, value, _ := strings.Cut(lines.Text(), ":")
		switch value = strings.TrimSpace(value); field {
		case "Package":
			p.Name = value
		case "Architecture":
			p.Arch = value
		case "Version":
			p.Version = value
		case "Status":
			removed = strings.HasSuffix(value, " config-files") || strings.HasSuffix(value, " not-installed")
		case "":
			if p.Name != "" && !removed {
				packages = append(packages, p)
			}
			p, removed = Package{}, false
		}
	}
	return packages, lines.Err()
}
