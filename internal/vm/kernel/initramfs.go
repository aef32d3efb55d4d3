package kernel

import (
	"bufio"
	"bytes"
	"cmp"
	"debug/elf"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// WriteInitramfs writes an uncompressed initramfs that holds the static program
// initBinary as /init, /dev/console, and the kernel's modules in /modules, named
// so that they sort in load order. The same inputs give the same bytes.
func (k *Kernel) WriteInitramfs(file, initBinary string) error {
	if err := CheckInit(initBinary); err != nil {
		return err
	}
	f, err := os.Create(file)
	if err != nil {
		return err
	}
	archive := cpio{w: bufio.NewWriter(f)}
	archive.add("dev", unix.S_IFDIR|0o755, 0, nil)
	archive.add("dev/console", unix.S_IFCHR|0o600, unix.Mkdev(5, 1), nil)
	archive.addProgram("init", initBinary)
	archive.add(modulesDir, unix.S_IFDIR|0o755, 0, nil)
	for _, name := range k.Modules {
		archive.addFile(path.Join(modulesDir, name), filepath.Join(filepath.Dir(k.Path), modulesDir, name))
	}
	archive.add("TRAILER!!!", 0, 0, nil)
	if err := cmp.Or(archive.err, archive.w.Flush(), f.Close()); err != nil {
		return fmt.Errorf("writing the initramfs: %w", err)
	}
	return nil
}

// CheckInit says why a program cannot run alone in an initramfs. The kernel
// would only panic, saying that there is no such file.
func CheckInit(program string) error {
	f, err := elf.Open(program)
	if err != nil {
		return fmt.Errorf("%s is not a Linux program: %w", program, err)
	}
	defer f.Close()
	if want := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]; f.Machine != want {
		return fmt.Errorf("%s is for %s, and guests here are %s: build it with GOARCH=%[3]s", program, f.Machine, runtime.GOARCH)
	}
	if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s is dynamically linked: build it with CGO_ENABLED=0, and without -race or -buildmode=pie", program)
	}
	return nil
}

// cpio writes the "newc" format. Errors wait in err and in w.
type cpio struct {
	w     *bufio.Writer
	inode int
	err   error
}

func (c *cpio) addFile(name, source string) {
	data, err := os.ReadFile(source)
	c.err = cmp.Or(c.err, err)
	c.add(name, unix.S_IFREG|0o644, 0, data)
}

// addProgram leaves out symbols and debugging information, which follow the
// segments and would stay in the memory of every template.
func (c *cpio) addProgram(name, source string) {
	data, readErr := os.ReadFile(source)
	program, err := elf.NewFile(bytes.NewReader(data))
	if c.err = cmp.Or(c.err, readErr, err); c.err != nil {
		return
	}
	if program.Section(".symtab") != nil {
		var end uint64
		for _, segment := range program.Progs {
			end = max(end, segment.Off+segment.Filesz)
		}
		data = data[:min(end, uint64(len(data)))]
	}
	c.add(name, unix.S_IFREG|0o755, 0, data)
}

func (c *cpio) add(name string, mode uint32, device uint64, data []byte) {
	c.inode++
	const uid, gid, links, mtime, major, minor, checksum = 0, 0, 1, 0, 0, 0, 0
	header := fmt.Appendf(nil, "070701%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%s\x00",
		c.inode, mode, uid, gid, links, mtime, len(data), major, minor,
		unix.Major(device), unix.Minor(device), len(name)+1, checksum, name)
	for _, part := range [][]byte{header, data} {
		_, _ = c.w.Write(part)
		_, _ = c.w.Write(make([]byte, -len(part)&3))
	}
}
