package rootfs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// flattenAnything allows an error, but not a bad filesystem.
func flattenAnything(t *testing.T, layers ...rootfs.Layer) {
	// A sparse file may rightly claim many gigabytes.
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	out := filepath.Join(t.TempDir(), "fs")
	result, err := rootfs.Write(ctx, out, layers, rootfs.Options{Inventory: true})
	if err != nil {
		return
	}
	// It also finds blocks that a removed file leaked, or that two files share.
	testimage.Fsck(t, out)
	for _, f := range result.Files {
		if strings.Contains(f.Path, "/.wh.") || path.Clean(f.Path) != f.Path {
			t.Errorf("the tree has %q", f.Path)
		}
	}
	if result.Size != fatal.Must(os.Stat(out)).Size() {
		t.Errorf("the size is not %d", result.Size)
	}
}

func FuzzLayerBytes(f *testing.F) {
	lower := testimage.Tar(f, file("a/b", "x").WithXattr("user.k", "v"), symlink("l", "a"), file("var/lib/dpkg/status", "Package: p\n"))
	upper := testimage.Tar(f, marker("l/.wh.b"), hardLink("h", "l"), testimage.Special("c", tar.TypeChar, 1, 3))
	f.Add([]byte(lower), []byte(gzipped(upper)))
	f.Fuzz(func(t *testing.T, lower, upper []byte) {
		flattenAnything(t, testimage.Layer(lower), testimage.Layer(upper))
	})
}

// Tar's checksums keep FuzzLayerBytes from most of the flattening. Here a line
// is an entry: its type, its name, and its target or content. An empty one
// starts a layer.
func FuzzFlatten(f *testing.F) {
	f.Add("5 a\n0 a/f x\n2 l ../a\n1 h l/f\n\n0 l/g y\n0 a/.wh..wh..opq\n1 a h\n\n0 .wh.h\n6 p\n2 s s")
	f.Add("0 d/f x\n\n0 d/g y\n1 d d/f\n0 .wh.d")
	f.Fuzz(func(t *testing.T, script string) {
		var layers []rootfs.Layer
		for text := range strings.SplitSeq(script, "\n\n") {
			var layer bytes.Buffer
			w := tar.NewWriter(&layer)
			for line := range strings.Lines(text) {
				fields := append(strings.Fields(line), "0", "f", "")
				hdr := &tar.Header{Typeflag: fields[0][0], Name: fields[1], Linkname: fields[2], Size: int64(len(fields[2]))}
				if w.WriteHeader(hdr) == nil {
					_, _ = w.Write([]byte(fields[2])) // only some types take content
				}
			}
			layers = append(layers, testimage.Layer(layer.Bytes()))
		}
		flattenAnything(t, layers...)
	})
}
