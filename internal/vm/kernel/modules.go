package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// essentialModules are those without which no guest boots.
func essentialModules() []string { return []string{"virtio_mmio", "virtio_blk", "ext4", "overlay"} }

// guestModules are loaded, in this order, wherever they are not built in.
// ext4 asks for crc32c at run time, so it does not list it as a dependency.
func guestModules() []string {
	return slices.Concat([]string{"crc32c_generic"}, essentialModules(),
		[]string{"virtio_console", "vmw_vsock_virtio_transport", "vmgenid", "unix", "tun"})
}

type module struct {
	name           string
	code           []byte
	needs, aliases []string
}

// moduleTree is what a guest gets of a kernel's modules, each list in load order.
type moduleTree struct {
	boot, later []module
	builtin     []byte // the file modules.builtin
}

// moduleParents lists the directories that may hold one directory per release.
func (p packed) moduleParents() (dirs []string) {
	for _, root := range p.roots {
		for _, sub := range []string{"lib/modules", "usr/lib/modules", "modules"} {
			dirs = append(dirs, filepath.Join(root, sub))
		}
	}
	return dirs
}

// findModules returns the directory of a kernel's modules, or "".
func findModules(p packed, release string) string {
	for _, parent := range append(p.moduleParents(), filepath.Dir(filepath.Dir(p.image))) {
		dir := filepath.Join(parent, release)
		for _, sign := range []string{"kernel", "modules.builtin"} {
			if _, err := os.Stat(filepath.Join(dir, sign)); err == nil {
				return dir
			}
		}
	}
	return ""
}

// moduleName returns the name of the module in a file, or "" for another file.
func moduleName(path string) string {
	name, suffix, ok := strings.Cut(filepath.Base(path), ".ko")
	if !ok || !slices.Contains([]string{"", ".xz", ".zst", ".gz"}, suffix) {
		return ""
	}
	return strings.ReplaceAll(name, "-", "_")
}

// moduleSet gathers modules, each after those it depends on. It reads the
// modules themselves, since modules.dep is made only when a package is installed.
type moduleSet struct {
	unread map[string]string // name to path
	list   []module
}

func readModules(dir string, wanted []string) (*moduleTree, error) {
	set := moduleSet{unread: map[string]string{}}
	err := filepath.WalkDir(dir+"/", func(path string, _ fs.DirEntry, err error) error {
		if name := moduleName(path); name != "" {
			set.unread[name] = path
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	tree := new(moduleTree)
	// Without this file, only a boot will tell.
	if tree.builtin, err = os.ReadFile(filepath.Join(dir, "modules.builtin")); err == nil {
		err = set.checkEssentials(tree.builtin)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, name := range wanted {
		if err := set.add(name); err != nil {
			return nil, err
		}
	}
	tree.boot, set.list = set.list, nil
	for _, name := range slices.Sorted(maps.Keys(set.unread)) {
		if onDemand(strings.TrimPrefix(set.unread[name], dir)) {
			if err := set.add(name); err != nil {
				return nil, err
			}
		}
	}
	tree.later = set.list
	return tree, nil
}

func (s *moduleSet) checkEssentials(builtin []byte) error {
	for _, name := range essentialModules() {
		if s.unread[name] == "" && !bytes.Contains(builtin, []byte("/"+name+".ko")) {
			return fmt.Errorf("it has no %s driver, built in or as a module, and a guest cannot boot without one", name)
		}
	}
	return nil
}

func (s *moduleSet) add(name string) error {
	path, ok := s.unread[name]
	if !ok {
		return nil // built in, or added already
	}
	delete(s.unread, name)
	m, err := readModule(path)
	if err != nil {
		return fmt.Errorf("module %s: %w", name, err)
	}
	for _, need := range m.needs {
		if err := s.add(need); err != nil {
			return err
		}
	}
	s.list = append(s.list, m)
	return nil
}

func readModule(path string) (m module, err error) {
	m.name = moduleName(path)
	if m.code, err = readFile(path); err == nil {
		m.code, err = inflate(m.code)
	}
	if err != nil {
		return m, err
	}
	file, err := elf.NewFile(bytes.NewReader(m.code))
	if err != nil {
		return m, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return m, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok {
			m.needs = strings.Split(strings.ReplaceAll(list, "-", "_"), ",")
		} else if alias, ok := strings.CutPrefix(field, "alias="); ok {
			m.aliases = append(m.aliases, alias)
		}
	}
	return m, err
}
