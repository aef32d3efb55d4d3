// Package testimage makes small container images for tests, and checks the
// filesystems made from them.
package testimage

import (
	"bytes"
	"cmp"
	"debug/elf"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/registry/image"
)

// Options describe an image.
type Options struct {
	Env             []string // NAME=VALUE
	User, Workdir   string
	Entrypoint, Cmd []string
	Arch            string // default: this machine's

	// Files maps paths to contents. They belong to root, and have mode 0755 if
	// they start with "#!" or are ELF, else 0644.
	Files map[string]string
	// Entries follow Files in the same layer, for whatever else a test needs.
	Entries []Entry
}

// Busybox returns the name (oci:DIR:latest) of an image with a static busybox
// and all its commands in /bin. Beside root it has the user "user" (1000:1000,
// also in the group "extra", 2000; at home in /home/user).
func Busybox(t testing.TB, opts Options) string {
	t.Helper()
	path, binary := BusyboxBinary(t)
	list, err := exec.Command(path, "--list").Output()
	if err != nil {
		t.Fatalf("listing busybox's commands: %v", err)
	}
	base := []Entry{
		Dir("bin"), Dir("etc"), Dir("home"), Dir("root").WithMode(0o700), Dir("tmp").WithMode(0o1777),
		Dir("home/user").WithOwner(1000, 1000),
		File("bin/busybox", binary).WithMode(0o755),
		File("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n"),
		File("etc/group", "root:x:0:\nuser:x:1000:\nextra:x:2000:user\n"),
	}
	for command := range strings.FieldsSeq(string(list)) {
		if command != "busybox" {
			base = append(base, Symlink("bin/"+command, "busybox"))
		}
	}
	return Layout(t, opts, Tar(t, base...))
}

// BusyboxBinary returns the path and the bytes of a static busybox, or skips the test.
func BusyboxBinary(t testing.TB) (path, content string) {
	t.Helper()
	path = Tool(t, "busybox")
	data, err := os.ReadFile(path)
	fatal.If(t, err)
	binary, err := elf.NewFile(bytes.NewReader(data))
	if err != nil || slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		t.Skipf("%s is not a static binary: install busybox-static", path)
	}
	return path, string(data)
}

// Layout returns the name (oci:DIR:latest) of an image of the given layers,
// and one more if opts has files.
func Layout(t testing.TB, opts Options, layers ...Layer) string {
	t.Helper()
	if entries := opts.entries(); len(entries) > 0 {
		layers = append(slices.Clone(layers), Tar(t, entries...))
	}
	dir := t.TempDir()
	var stored []image.Layer
	for _, layer := range layers {
		path := filepath.Join(dir, "layer-"+digest.FromBytes(layer).Encoded())
		fatal.If(t, os.WriteFile(path, layer, 0o600))
		stored = append(stored, describe(t, path, layer))
	}
	name := "oci:" + filepath.Join(dir, "oci") + ":latest"
	_, err := image.Write(t.Context(), name, &image.Image{Layers: stored, Config: ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: cmp.Or(opts.Arch, runtime.GOARCH)},
		Config:   ocispec.ImageConfig{Env: opts.Env, User: opts.User, WorkingDir: opts.Workdir, Entrypoint: opts.Entrypoint, Cmd: opts.Cmd},
	}})
	fatal.If(t, err)
	return name
}

func describe(t testing.TB, path string, layer []byte) image.Layer {
	plain, err := decompress.Reader(bytes.NewReader(layer))
	fatal.If(t, err)
	diffID, err := digest.FromReader(plain)
	fatal.If(t, err)
	mediaType := ocispec.MediaTypeImageLayer
	if format := decompress.Detect(layer); format != decompress.None {
		mediaType += "+" + string(format)
	}
	return image.FileLayer(path, ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(layer), Size: int64(len(layer))}, diffID)
}

func (o Options) entries() []Entry {
	var entries []Entry
	for _, path := range slices.Sorted(maps.Keys(o.Files)) {
		entry := File(strings.TrimPrefix(path, "/"), o.Files[path])
		if strings.HasPrefix(entry.Content, "#!") || strings.HasPrefix(entry.Content, elf.ELFMAG) {
			entry.Mode = 0o755
		}
		entries = append(entries, entry)
	}
	return append(entries, o.Entries...)
}
