package dockerfile

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/rootfs"
)

// tree returns a state's files. It is good until the last step has run.
func (b *Build) tree(ctx context.Context, of *state) (files.Image, error) {
	if tree, ok := b.trees[of]; ok {
		return tree, nil
	}
	tree, err := rootfs.Load(ctx, b.cache.TempDir(), rootfs.Layers(of.layers))
	if err != nil {
		return files.Image{}, err
	}
	b.trees[of] = files.Image{Tree: tree}
	return b.trees[of], nil
}

// outline returns a tree with the names of a state's files, but not their content.
func (b *Build) outline(ctx context.Context, of *state) (files.Image, error) {
	var outlines []rootfs.Layer
	for _, layer := range of.layers {
		path, err := b.cache.File(stepcache.Outlines, layer.Digest.String(), func(path string) error {
			return writeOutline(ctx, path, layer)
		})
		if err != nil {
			return files.Image{}, fmt.Errorf("reading layer %s: %w", layer.Digest, err)
		}
		defer os.Remove(path)
		outlines = append(outlines, tarFile(path))
	}
	tree, err := rootfs.Load(ctx, b.cache.TempDir(), outlines)
	return files.Image{Tree: tree}, err
}

func writeOutline(ctx context.Context, path string, layer rootfs.Layer) error {
	blob, err := layer.Open()
	if err != nil {
		return err
	}
	defer blob.Close()
	return writeFile(path, func(w io.Writer) error { return files.Outline(ctx, w, blob) })
}

func writeFile(path string, fill func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(file, 256<<10)
	return cmp.Or(fill(buffered), buffered.Flush(), file.Close())
}

// tarFile is a layer in a file of the host.
type tarFile string

func (f tarFile) Open() (io.ReadCloser, error) { return os.Open(string(f)) }
