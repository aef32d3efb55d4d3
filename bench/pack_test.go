package bench

import (
	"io"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// packInto packs into a directory store, as a build does, and opens the result.
func packInto(b *testing.B, dir string, bundle *snapshotfmt.Bundle, opts snapshotfmt.PackOptions) (*snapshotfmt.Template, snapshotfmt.Stats) {
	store := storeAt(b, "file://"+dir+"/packed")
	packed, err := snapshotfmt.Pack(b.Context(), bundle, store, opts)
	fatal.If(b, err)
	template, err := snapshotfmt.Open(b.Context(), store, packed.Manifest)
	fatal.If(b, err)
	return template, packed.Stats
}

func loadBase(b *testing.B, template *snapshotfmt.Template) *snapshotfmt.Base {
	base, err := template.LoadBase(b.Context())
	fatal.If(b, err)
	return base
}

// inEmptyDir times do, and then removes what it wrote.
func inEmptyDir(b *testing.B, do func(dir string)) func() time.Duration {
	return func() time.Duration {
		dir := b.TempDir()
		defer os.RemoveAll(dir)
		return timed(func() { do(dir) })
	}
}

// casync adds a template's files to the store in dir, and returns its size.
func casync(b *testing.B, dir string, t *built) int64 {
	out := shell(b, `for name in "${@:3}"; do casync make --store="$1/store" "$1/$name.caibx" "$2/$name" >/dev/null; done
		find "$1/store" -type f -printf '%s\n' | awk '{ sum += $1 } END { printf "%.0f", sum }'`,
		append([]string{dir, t.dir}, snapshotfmt.FileNames()...)...)
	size, err := strconv.ParseInt(out, 10, 64)
	fatal.If(b, err)
	return size
}

func BenchmarkPack(b *testing.B) {
	first, second := openBuilt(b, shipped(b, "chromium")), openBuilt(b, chromiumRebuilt(b))
	var fresh *snapshotfmt.Template
	var whole, delta snapshotfmt.Stats
	inventory, err := first.Inventory(b.Context())
	fatal.If(b, err)
	nextInventory, err := second.Inventory(b.Context())
	fatal.If(b, err)
	boundHeap(b, "Peak heap, pack", 300*units.MiB, func() {
		fresh, whole = packInto(b, b.TempDir(), first.bundle, snapshotfmt.PackOptions{Hot: first.hot, Inventory: inventory})
	})
	times := medians(3,
		inEmptyDir(b, func(dir string) { packInto(b, dir, first.bundle, snapshotfmt.PackOptions{Hot: first.hot}) }),
		inEmptyDir(b, func(dir string) {
			_, delta = packInto(b, dir, second.bundle, snapshotfmt.PackOptions{Hot: second.hot, Inventory: nextInventory, Base: loadBase(b, fresh)})
		}),
		// The scratch disk is left out: zstd would read its gigabytes of holes.
		inEmptyDir(b, func(dir string) {
			shell(b, `zstd -q -3 -T0 --output-dir-flat "$1" "${@:2}"`, dir, first.bundle.Memory, first.bundle.Rootfs, first.bundle.VMState)
		}),
	)
	compareTimes(b, "Pack", times[0], "zstd -3 -T0", times[2], 1.5)
	compareTimes(b, "Pack a rebuild", times[1], "zstd -3 -T0", times[2], 1)

	var before int64
	chunks := b.TempDir()
	compareTimes(b, "Pack", times[0], "casync make", timed(func() { before = casync(b, chunks, first) }), 0.25)
	compareSizes(b, "Upload of a rebuild", delta.New, "casync", casync(b, chunks, second)-before, 0.2)

	compareSizes(b, "Whole template", whole.Total, "tar.zst", sizeOf(b, first.tarZst(b)), 0.87)
	memory := filepath.Join(b.TempDir(), "memory.zst")
	shell(b, `zstd -q -3 -T0 "$1" -o "$2"`, first.bundle.Memory, memory)
	compareSizes(b, "Its memory", whole.Memory, "zstd -3", sizeOf(b, memory), 0.18)
}

// The package is the Go compiler, put where it moves every other file's blocks.
func BenchmarkPackWithOnePackageMore(b *testing.B) {
	img, err := image.Open(b.Context(), baseImage(b, "chromium"), image.Options{CacheDir: b.TempDir()})
	fatal.If(b, err)
	var layers []rootfs.Layer
	for _, layer := range img.Layers {
		layers = append(layers, layer)
	}
	dir := b.TempDir()
	added := filepath.Join(dir, "package.tar.zst")
	shell(b, `tar -C "$(go env GOTOOLDIR)" --transform 's,^,aaa/,' -c compile | zstd -q -3 -o "$1"`, added)

	bundle := snapshotfmt.BundleIn(dir, &snapshotfmt.Config{Name: "package"})
	shell(b, `touch "$@"`, bundle.Memory, bundle.VMState, bundle.Scratch)
	var opts snapshotfmt.PackOptions
	var stats snapshotfmt.Stats
	for _, stack := range [][]rootfs.Layer{layers, append([]rootfs.Layer{archiveLayer(added)}, layers...)} {
		_, err := rootfs.Write(b.Context(), bundle.Rootfs, stack, rootfs.Options{})
		fatal.If(b, err)
		var template *snapshotfmt.Template
		template, stats = packInto(b, dir, bundle, opts)
		opts.Base = loadBase(b, template)
	}
	// Beside its own pages, it brings their hashes, a new index, and the filesystem's moved tables.
	compareSizes(b, "Upload for one package more", stats.New, "the package as tar.zst", sizeOf(b, added), noTarget)
}

type archiveLayer string

func (path archiveLayer) Open() (io.ReadCloser, error) { return os.Open(string(path)) }
