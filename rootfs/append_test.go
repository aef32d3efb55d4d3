package rootfs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// checkAppend writes the first layer and appends the others, so many at a time.
func checkAppend(t testimage.Fataler, folder string, layers []rootfs.Layer, each int) {
	ctx, whole, grown := context.Background(), filepath.Join(folder, "whole"), filepath.Join(folder, "grown")
	fatal.Must(rootfs.Write(ctx, grown, layers[:1], rootfs.Options{}))
	for from := 1; from < len(layers); from += each {
		to := min(from+each, len(layers))
		if err := rootfs.Append(ctx, grown, layers[from:to]); err != nil {
			t.Fatalf("appending: %v", err)
		}
		fatal.Must(rootfs.Write(ctx, whole, layers[:to], rootfs.Options{}))
		if !bytes.Equal(fatal.Must(os.ReadFile(grown)), fatal.Must(os.ReadFile(whole))) {
			t.Fatalf("with %d layers, the filesystem is not the one that Write makes", to)
		}
	}
}

func TestAppendGivesTheBytesOfWrite(t *testing.T) {
	block, hole := strings.Repeat("x", 4096), strings.Repeat("\x00", 4096)
	var many, holes entries
	for i := range 600 {
		name := fmt.Sprint("a-name-of-some-length-", i)
		many = append(many, file("many/"+name, name))
		if i%2 == 0 {
			holes = append(holes, marker("many/.wh."+name))
		}
	}
	layers := stack(t,
		append(many,
			file("linked", block), hardLink("second", "linked"), hardLink("third", "linked"), file("empty", ""),
			file("sparse", strings.Repeat(block+hole, 9)), symlink("long", strings.Repeat("x/../", 40)), symlink("m", "many"),
			file("not-utf8-\xff", "x").WithOwner(70001, 4_000_000_000).WithMode(0o6755).WithTime(time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)),
			file("noted", "x").WithXattr("user.small", "1").WithXattr("user.large", strings.Repeat("v", 900)),
			testimage.Special("null", tar.TypeChar, 1, 300), file("implied/f", ""), file("last", strings.Repeat(block, 50))),
		append(holes, marker(".wh.linked")),
		entries{marker(".wh.second"), file("m/through", strings.Repeat(block, 100)), hardLink("fourth", "third")},
		entries{},
		entries{marker(".wh.third"), marker(".wh.fourth"), marker(".wh.last"), dir("implied").WithMode(0o700)},
		entries{file("many/kept", "x"), marker("many/.wh..wh..opq")},
		entries{marker(".wh..wh..opq")},
		entries{file("again", "x"), marker(".wh.again")},
	)
	for _, each := range []int{1, 3} {
		checkAppend(t, t.TempDir(), layers, each)
	}
}

func TestAppendAgreesWithWriteOnAnyLayers(t *testing.T) {
	folder := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		layers, tree := genStack(t, folder)
		if tree == nil {
			return
		}
		tree.Close()
		checkAppend(t, folder, stack(t, layers...), 1)
	})
}

func TestAppendRefusesOtherFiles(t *testing.T) {
	path, layers := filepath.Join(t.TempDir(), "disk"), stack(t, entries{file("a", "1").WithOwner(0x12345678, 0)})
	written := func(opts rootfs.Options) []byte {
		fatal.Must(rootfs.Write(t.Context(), path, layers, opts))
		return fatal.Must(os.ReadFile(path))
	}
	good := written(rootfs.Options{})
	for name, data := range map[string][]byte{
		"empty": nil, "zeros": make([]byte, len(good)), "short": good[:len(good)-4096], "long": append(bytes.Clone(good), 1),
		"a changed inode": bytes.Replace(good, []byte{0x78, 0x56, 1, 0, 0, 0}, []byte{0x79, 0x56, 1, 0, 0, 0}, 1),
		"a writable disk": written(rootfs.Options{Free: 1 << 20}),
	} {
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		if err := rootfs.Append(t.Context(), path, layers); err == nil || !bytes.Equal(fatal.Must(os.ReadFile(path)), data) {
			t.Errorf("%s: want an error and no change, got %v", name, err)
		}
	}
}
