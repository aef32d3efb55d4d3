package bench

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

// chromiumLayer returns the Chromium image's name, its one layer, and that layer's file.
func chromiumLayer(b *testing.B) (name string, layer image.Layer, file string) {
	name = baseImage(b, "chromium")
	img, err := image.Open(b.Context(), name, image.Options{})
	fatal.If(b, err)
	layer = img.Layers[0]
	return name, layer, filepath.Join(strings.Split(name, ":")[1], "blobs", "sha256", layer.Digest.Encoded())
}

func inflate(file string, read func(io.Reader) error) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	r, err := gzip.NewReader(bufio.NewReaderSize(f, 64<<10))
	if err != nil {
		return err
	}
	return read(r)
}

func BenchmarkImageToExt4(b *testing.B) {
	name, layer, file := chromiumLayer(b)
	umoci, mkfs, dir := testimage.Tool(b, "umoci"), testimage.Tool(b, "mkfs.ext4"), b.TempDir()
	// Each starts with no output of an earlier round left to write back.
	fromClean := func(do func()) func() time.Duration {
		return func() time.Duration {
			shell(b, `chmod -Rf u+w "$1"; rm -rf "$1"/*; sync -f "$1"`, dir)
			return timed(do)
		}
	}
	times := medians(3,
		fromClean(func() { run(b, tool(benchHome, "sbxbuild", "rootfs", name, "-o", dir+"/ours", "--free", "0")) }),
		fromClean(func() {
			run(b, exec.Command(umoci, "raw", "unpack", fmt.Sprintf("--rootless=%t", os.Getuid() != 0), "--image", strings.TrimPrefix(name, "oci:"), dir+"/tree"))
			run(b, exec.Command(mkfs, "-q", "-d", dir+"/tree", dir+"/theirs", "2G"))
		}),
		fromClean(func() {
			fatal.If(b, inflate(file, func(r io.Reader) error {
				_, err := io.Copy(io.Discard, r)
				return err
			}))
		}),
	)
	compareTimes(b, "Image to ext4", times[0], "umoci + mkfs.ext4", times[1], 1/2.5)
	compareTimes(b, "Image to ext4, over its floor", times[0], "inflating the layer", times[2], 1.2)

	_, _, heap := convertLayers(b, dir+"/ours", layer)
	bound(b, "Image to ext4: peak heap", units.FormatSize(heap), "300 MiB", heap <= 300*units.MiB)
}

// convertLayers converts as a build does, with an inventory, and checks the result.
func convertLayers(b *testing.B, out string, layers ...rootfs.Layer) (result *rootfs.Result, took time.Duration, heap int64) {
	var err error
	heap = peakHeap(func() {
		took = timed(func() { result, err = rootfs.Write(b.Context(), out, layers, rootfs.Options{Inventory: true}) })
	})
	fatal.If(b, err)
	testimage.Fsck(b, out)
	return result, took, heap
}
