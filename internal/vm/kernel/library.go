package kernel

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// onDemand reports whether a guest may load the module at this path of a kernel's
// tree. Every template carries these, so they are what containers, firewalls,
// tunnels and disk images need, and no driver for hardware that a guest lacks.
func onDemand(file string) bool {
	_, file, _ = strings.Cut(file, "/kernel/")
	for dir, names := range map[string]string{
		"":              "crypto lib",
		"net":           "802 8021q bridge core ipv4 ipv6 key netfilter netlink packet sched sctp tls unix xfrm",
		"drivers/net":   "bonding dummy geneve ifb ipvlan macvlan macvtap nlmon veth vrf vxlan wireguard",
		"drivers/block": "brd loop nbd zram",
		"drivers/md":    "dm-crypt dm-mod dm-verity",
		"fs":            "autofs binfmt_misc erofs exfat fat fuse isofs squashfs",
		"fs/nls":        "nls_ascii nls_cp437 nls_iso8859-1 nls_utf8",
	} {
		for name := range strings.FieldsSeq(names) {
			if prefix := path.Join(dir, name); strings.HasPrefix(file, prefix+"/") || strings.HasPrefix(file, prefix+".ko") {
				return true
			}
		}
	}
	return false
}

// WithoutLibrary returns the kernel with only the modules that it boots with.
func (k *Kernel) WithoutLibrary() *Kernel {
	bare := *k
	bare.Digest, bare.LibrarySize = digest.FromString(k.Digest+" without a library").String(), 0
	return &bare
}

// AppendLibrary adds to an image's filesystem a second one, of the modules that
// load on demand. It has LibrarySize bytes, which may be none.
func (k *Kernel) AppendLibrary(rootfs string) error {
	if k.LibrarySize == 0 {
		return nil
	}
	library, err := os.Open(filepath.Join(filepath.Dir(k.Path), libraryFile))
	if err != nil {
		return err
	}
	defer library.Close()
	f, err := os.OpenFile(rootfs, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = io.CopyN(f, library, k.LibrarySize)
	return cmp.Or(err, f.Close())
}

// writeLibrary writes a directory of modules as ext4, and returns its size. Those
// that are loaded at boot are only in its indexes.
func writeLibrary(file string, tree *moduleTree) (size int64, err error) {
	files := indexes(slices.Concat(tree.boot, tree.later), tree.builtin)
	for _, m := range tree.later {
		files[m.name+".ko"] = m.code
	}
	err = atomicfile.Write(file, func(f *os.File) error {
		w, err := ext4.NewWriter(f, ext4.Options{})
		if err != nil {
			return err
		}
		root := &ext4.Node{Mode: fs.ModeDir | 0o755, Children: map[string]*ext4.Node{}}
		for _, name := range slices.Sorted(maps.Keys(files)) {
			node := &ext4.Node{Mode: 0o644}
			if node.Content, err = w.Store(bytes.NewReader(files[name]), int64(len(files[name]))); err != nil {
				return err
			}
			root.Children[name] = node
		}
		size, err = w.Finish(root)
		return err
	})
	return size, err
}

// indexes returns the files that depmod would write for modules, which are in
// load order. The agent and BusyBox read the text, and kmod the rest.
func indexes(modules []module, builtin []byte) map[string][]byte {
	var dep, alias, devname []byte
	var depIndex, aliasIndex, builtinIndex index
	needs := map[string][]string{} // all of them, the first to load last
	for _, m := range modules {
		var all []string
		for _, direct := range m.needs {
			if indirect, isModule := needs[direct]; isModule {
				all = slices.Concat([]string{direct + ".ko"}, indirect, all)
			}
		}
		for i, file := range all {
			if !slices.Contains(all[i+1:], file) {
				needs[m.name] = append(needs[m.name], file)
			}
		}
		needs[m.name] = slices.Clip(needs[m.name]) // it is now in the map
		line := strings.Join(append([]string{m.name + ".ko:"}, needs[m.name]...), " ")
		dep, depIndex = fmt.Appendln(dep, line), append(depIndex, pair{m.name, line})

		var node, number string
		for _, name := range m.aliases {
			alias, aliasIndex = fmt.Appendln(alias, "alias", name, m.name), append(aliasIndex, pair{strings.ReplaceAll(name, "-", "_"), m.name})
			var major, minor int
			if rest, ok := strings.CutPrefix(name, "devname:"); ok {
				node = rest
			} else if _, err := fmt.Sscanf(name, "char-major-%d-%d", &major, &minor); err == nil {
				number = fmt.Sprintf("c%d:%d", major, minor)
			}
		}
		if node != "" && number != "" {
			devname = fmt.Appendln(devname, m.name, node, number)
		}
	}
	for file := range strings.FieldsSeq(string(builtin)) {
		builtinIndex = append(builtinIndex, pair{moduleName(file), ""})
	}
	return map[string][]byte{
		"modules.dep": dep, "modules.alias": alias, "modules.devname": devname, "modules.builtin": builtin,
		"modules.dep.bin": depIndex.encode(), "modules.alias.bin": aliasIndex.encode(), "modules.builtin.bin": builtinIndex.encode(),
		"modules.symbols.bin": index{}.encode(), "modules.builtin.alias.bin": index{}.encode(),
	}
}
