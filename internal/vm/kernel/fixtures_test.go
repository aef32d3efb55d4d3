package kernel

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/ulikunitz/xz"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

const testRelease = "6.12.0-test"

func needAMD64(t testing.TB) {
	if runtime.GOARCH != "amd64" {
		t.Skip("these kernels are for x86")
	}
}

// elfFile returns an x86-64 ELF file whose .modinfo section holds text.
func elfFile(text string) []byte {
	const names, start = "\x00.modinfo\x00", 64 + 3*64
	header := elf.Header64{Type: uint16(elf.ET_REL), Machine: uint16(elf.EM_X86_64), Version: 1, Shoff: 64, Ehsize: 64, Shentsize: 64, Shnum: 3, Shstrndx: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	data, _ := binary.Append(nil, binary.LittleEndian, header)
	data, _ = binary.Append(data, binary.LittleEndian, []elf.Section64{
		{},
		{Type: uint32(elf.SHT_STRTAB), Off: start, Size: uint64(len(names))},
		{Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: uint64(start + len(names)), Size: uint64(len(text))},
	})
	return append(append(data, names+text...), make([]byte, 1024)...)
}

func vmlinux() []byte {
	return elfFile("Linux version %s (%s)\x00Linux version " + testRelease + " (nobody@example) #1")
}

func armImage() []byte {
	data := vmlinux()
	copy(data, "MZ\x00\x00")
	copy(data[0x38:], "ARM\x64")
	return data
}

func compress(t testing.TB, kind string, data []byte) []byte {
	var out bytes.Buffer
	var w io.WriteCloser
	var err error
	switch kind {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "xz":
		w, err = xz.NewWriter(&out)
	case "zstd":
		w, err = zstd.NewWriter(&out)
	case "lz4":
		legacy := lz4.NewWriter(&out)
		w, err = legacy, legacy.Apply(lz4.LegacyOption(true))
	}
	fatal.If(t, err)
	_, err = w.Write(data)
	fatal.If(t, errors.Join(err, w.Close()))
	return out.Bytes()
}

func bzImage(t testing.TB, kind string) []byte {
	payload := compress(t, kind, vmlinux())
	if kind != "gzip" {
		payload = binary.LittleEndian.AppendUint32(payload, uint32(len(vmlinux())))
	}
	data := make([]byte, 3*512+100)
	data[0x1f1] = 2
	copy(data[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(data[0x248:], 100)
	binary.LittleEndian.PutUint32(data[0x24c:], uint32(len(payload)))
	return append(append(data, payload...), "the decompressor"...)
}

func zboot(t testing.TB) []byte {
	payload := compress(t, "zstd", armImage())
	data := make([]byte, 1024)
	copy(data, "MZ\x00\x00zimg")
	binary.LittleEndian.PutUint32(data[8:], uint32(len(data)))
	binary.LittleEndian.PutUint32(data[12:], uint32(len(payload)))
	return append(data, payload...)
}

const testModules = "lib/modules/" + testRelease + "/"

// packageFiles are a distribution's kernel, whose modules load in the order of packageModules.
func packageFiles(t testing.TB) map[string]string {
	return map[string]string{
		"boot/vmlinuz-" + testRelease:                string(bzImage(t, "zstd")),
		"boot/config-" + testRelease:                 "CONFIG_X=y",
		testModules + "modules.builtin":              "kernel/fs/ext4/ext4.ko\nkernel/fs/overlayfs/overlay.ko\n",
		testModules + "kernel/a/virtio_mmio.ko.xz":   string(compress(t, "xz", elfFile("depends=virtio,virtio-ring\x00"))),
		testModules + "kernel/a/virtio_blk.ko.zst":   string(compress(t, "zstd", elfFile("license=GPL\x00depends=virtio\x00"))),
		testModules + "kernel/b/virtio.ko":           string(elfFile("depends=virtio_ring\x00")),
		testModules + "kernel/b/virtio-ring.ko.gz":   string(compress(t, "gzip", elfFile("depends=\x00"))),
		testModules + "kernel/sound/not_wanted.ko":   "never read",
		testModules + "kernel/a/virtio_blk.ko.debug": "never read",
	}
}

var packageModules = []string{"00-virtio_ring.ko", "01-virtio.ko", "02-virtio_mmio.ko", "03-virtio_blk.ko"}

func tarOf(t testing.TB, prefix string, files map[string]string) testimage.Layer {
	var entries []testimage.Entry
	for name, content := range files {
		entries = append(entries, testimage.File(prefix+name, content))
	}
	return testimage.Tar(t, entries...)
}

func deb(t testing.TB, files map[string]string) string {
	text := debMagic
	for _, member := range [][2]string{{"debian-binary", "2.0\n"}, {"control.tar", "odd"}, {"data.tar.zst", string(compress(t, "zstd", tarOf(t, "./", files)))}} {
		text += fmt.Sprintf("%-48s%-10d`\n%s%s", member[0], len(member[1]), member[1], "\n"[:len(member[1])%2])
	}
	return text
}

// tree writes files into a new directory, whose name would be a pattern to Glob.
func tree(t testing.TB, files map[string]string) string {
	root := filepath.Join(t.TempDir(), "[a]")
	for name, content := range files {
		path := filepath.Join(root, name)
		fatal.If(t, os.MkdirAll(filepath.Dir(path), 0o755))
		fatal.If(t, os.WriteFile(path, []byte(content), 0o755))
	}
	return root
}

func file(t testing.TB, content string) string {
	return filepath.Join(tree(t, map[string]string{"file": content}), "file")
}
