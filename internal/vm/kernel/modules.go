package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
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
	name string
	code []byte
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

func readModules(dir string, wanted []string) ([]module, error) {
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
	if err := set.checkEssentials(dir); err != nil {
		return nil, err
	}
	for _, name := range wanted {
		if err := set.add(name); err != nil {
			return nil, err
		}
	}
	return set.list, nil
}

func (s *moduleSet) checkEssentials(dir string) error {
	builtin, err := os.ReadFile(filepath.Join(dir, "modules.builtin"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // only a boot will tell
	} else if err != nil {
		return err
	}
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
	code, needs, err := readModule(path)
	if err != nil {
		return fmt.Errorf("module %s: %w", name, err)
	}
	for _, need := range needs {
		if err := s.add(need); err != nil {
			return err
		}
	}
	s.list = append(s.list, module{name, code})
	return nil
}

func readModule(path string) (code []byte, needs []string, err error) {
	if code, err = readFile(path); err == nil {
		code, err = inflate(code)
	}
	if err != nil {
		return nil, nil, err
	}
	file, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return nil, nil, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok {
			needs = strings.Split(strings.ReplaceAll(list, "-", "_"), ",")
		}
	}
	return code, needs, err
}
