package dockerfile

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

func TestTheRootDriveFollowsTheLayers(t *testing.T) {
	p := newProject(t, nil)
	cache, err := stepcache.Open(t.Context(), p.opts.CacheDir)
	p.must(err)
	defer cache.Close()

	// A letter stands for a layer. Those in capitals cannot be read.
	layersOf := func(names string) (layers []image.Layer) {
		for _, name := range names {
			tar := testimage.Tar(t, testimage.File(string(name|0x20), "x"), testimage.File("top", string(name|0x20)))
			path := filepath.Join(t.TempDir(), "layer")
			if name >= 'a' {
				p.must(os.WriteFile(path, tar, 0o600))
			}
			id := digest.FromBytes(tar)
			layers = append(layers, image.FileLayer(path, ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: id, Size: int64(len(tar))}, id))
		}
		return layers
	}
	write := func(path, names string) error {
		_, err := rootfs.Write(t.Context(), path, rootfs.Layers(layersOf(strings.ToLower(names))), rootfs.Options{})
		return err
	}
	drive := rootDrive{cache: cache}
	visit := func(why string, states ...string) {
		for _, names := range states {
			whole := filepath.Join(t.TempDir(), "whole")
			if err := cmp.Or(drive.moveTo(t.Context(), layersOf(names)), write(whole, names)); err != nil {
				t.Fatalf("%s, at %s: %v", why, names, err)
			}
			got, _ := os.ReadFile(drive.path)
			if want, _ := os.ReadFile(whole); !bytes.Equal(got, want) {
				t.Fatalf("%s, at %s: the drive has other files", why, names)
			}
		}
	}
	visit("a stage's steps read each layer once", "a", "A", "Ab", "ABcd", "ABCD", "ABCDe")
	visit("the first drive stayed as it was", "A")
	visit("another stage", "x", "Xy")
	visit("a stage that starts from a cached drive", "Abc", "ABCf")
	visit("its first drive was cached too", "X", "ABC")
	if drive.moveTo(t.Context(), layersOf("ABCg")) != nil || drive.moveTo(t.Context(), layersOf("ABCGhI")) == nil {
		t.Fatal("want an error for the missing layer, and no other")
	}
	visit("after a failure", "ABCg", "ABCGh")

	_, err = cache.File(stepcache.Drives, hashLayers(layersOf("o")), func(path string) error { return os.WriteFile(path, []byte("damaged"), 0o600) })
	p.must(err)
	visit("a damaged drive", "op", "OPq")
	visit("no layers", "", "z")
}
