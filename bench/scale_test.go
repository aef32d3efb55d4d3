package bench

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// linear allows 10% for noise.
const linear = 1.1

// atOnceAndInParts times a large job in the middle of the same work done in
// parts. Each part has files of its own: one that reused the memory of the last
// would be spared the cost of filling the page cache.
func atOnceAndInParts(parts int, whole func() time.Duration, part func(i int) time.Duration) (atOnce, inParts time.Duration) {
	for i := range parts {
		if i == parts/2 {
			atOnce = whole()
		}
		inParts += part(i)
	}
	return atOnce, inParts
}

// The large image has the Chromium image's files eleven times, in a layer each.
func BenchmarkImageToExt4TenTimes(b *testing.B) {
	_, _, file := chromiumLayer(b)
	dir := b.TempDir()
	layers := make([]rootfs.Layer, 11)
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range layers {
		group.Go(func() error {
			return inflate(file, func(r io.Reader) (err error) {
				layers[i], err = writeMovedLayer(fmt.Sprintf("%s/layer%d", dir, i), r)
				return err
			})
		})
	}
	fatal.If(b, group.Wait())
	shell(b, `sync -f "$1"`, dir)

	var result *rootfs.Result
	var heap int64
	all, each := atOnceAndInParts(len(layers), func() (took time.Duration) {
		result, took, heap = convertLayers(b, dir+"/all", layers...)
		return took
	}, func(i int) time.Duration {
		_, took, _ := convertLayers(b, fmt.Sprint(dir, "/", i), layers[i])
		return took
	})
	what := fmt.Sprintf("Image to ext4, %s in %d files", units.FormatSize(result.Size), len(result.Files))
	compareTimes(b, what, all, "its 11 layers one by one", each, linear)
	bound(b, what+": peak heap", units.FormatSize(heap), "1 GiB", heap <= units.GiB)
}

// writeMovedLayer writes a layer with all of source in a directory named after file.
func writeMovedLayer(file string, source io.Reader) (rootfs.Layer, error) {
	f, err := os.Create(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	sum := digest.Canonical.Digester()
	buffered := bufio.NewWriterSize(io.MultiWriter(f, sum.Hash()), 1<<20)
	packed, _ := gzip.NewWriterLevel(buffered, gzip.BestSpeed)
	if err := errors.Join(moveEntries(tar.NewWriter(packed), tar.NewReader(source), filepath.Base(file)), packed.Close(), buffered.Flush()); err != nil {
		return nil, err
	}
	size, err := f.Seek(0, io.SeekCurrent)
	return image.FileLayer(file, ocispec.Descriptor{Digest: sum.Digest(), Size: size}, ""), err
}

func moveEntries(out *tar.Writer, in *tar.Reader, dir string) error {
	for {
		hdr, err := in.Next()
		if errors.Is(err, io.EOF) {
			return out.Close()
		} else if err != nil {
			return err
		}
		hdr.Name, hdr.Format = path.Join(dir, hdr.Name), tar.FormatPAX
		if hdr.Typeflag == tar.TypeLink {
			hdr.Linkname = path.Join(dir, hdr.Linkname)
		}
		if err := out.WriteHeader(hdr); err != nil {
			return err
		}
		if _, err := io.Copy(out, in); err != nil {
			return err
		}
	}
}

func BenchmarkPackTenTimesTheSize(b *testing.B) {
	one, source := openBuilt(b, shipped(b, "chromium")), b.TempDir()
	big := snapshotfmt.BundleIn(source, &snapshotfmt.Config{Name: "big"})
	big.VMState, big.Scratch = one.bundle.VMState, one.bundle.Scratch
	repeatStamped(b, big.Rootfs, one.bundle.Rootfs, 10)
	repeatStamped(b, big.Memory, one.bundle.Memory, 10)
	fatal.If(b, os.Truncate(big.Memory, 16*units.GiB))
	var parts [10]snapshotfmt.Bundle
	for i := range parts {
		parts[i] = *one.bundle
		parts[i].Rootfs, parts[i].Memory = fmt.Sprint(big.Rootfs, i), fmt.Sprint(big.Memory, i)
		fatal.If(b, errors.Join(sparse.Copy(parts[i].Rootfs, one.bundle.Rootfs), sparse.Copy(parts[i].Memory, one.bundle.Memory)))
	}

	// Only the small size would fit in the page cache, so both are read from the
	// disk, and both are written to it.
	pack := func(bundle *snapshotfmt.Bundle, into **snapshotfmt.Template) time.Duration {
		shell(b, `sync; for file; do dd if="$file" iflag=nocache count=0 status=none; done`, bundle.Rootfs, bundle.Memory)
		return timed(func() { *into, _ = packInto(b, b.TempDir(), bundle, snapshotfmt.PackOptions{Hot: one.hot}) })
	}
	var large *snapshotfmt.Template
	var small [len(parts)]*snapshotfmt.Template
	atOnce, inParts := atOnceAndInParts(len(small), func() (took time.Duration) {
		boundHeap(b, "Peak heap, pack at ten times the size", units.GiB, func() { took = pack(big, &large) })
		return took
	}, func(i int) time.Duration { return pack(&parts[i], &small[i]) })
	compareTimes(b, "Pack at ten times the size", atOnce, "ten of Chromium", inParts, linear)
	layers := len(large.Manifest.Layers)
	bound(b, "Its layers", strconv.Itoa(layers), strconv.Itoa(snapshotfmt.MaxLayers), layers <= snapshotfmt.MaxLayers)
	fatal.If(b, os.RemoveAll(source)) // room for the unpacked files

	unpack := func(t *snapshotfmt.Template) time.Duration {
		shell(b, "sync")
		return timed(func() {
			_, err := t.Unpack(b.Context(), b.TempDir(), snapshotfmt.UnpackOptions{})
			fatal.If(b, err)
			shell(b, "sync")
		})
	}
	atOnce, inParts = atOnceAndInParts(len(small), func() (took time.Duration) {
		boundHeap(b, "Peak heap, unpack at ten times the size", units.GiB, func() { took = unpack(large) })
		return took
	}, func(i int) time.Duration { return unpack(small[i]) })
	compareTimes(b, "Unpack at ten times the size", atOnce, "ten of Chromium", inParts, linear)
}
