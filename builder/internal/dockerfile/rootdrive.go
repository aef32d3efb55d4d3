package dockerfile

import (
	"context"
	"os"
	"slices"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

// rootDrive is the drive with the files that the latest RUN step started from.
// Only the host writes to it, and only layers.
//
// The first one that a stage needs is cached, since the step that is being edited
// runs on the same files again and again. The later steps share one copy of that,
// to which each layer is added.
type rootDrive struct {
	cache  *stepcache.Cache
	path   string
	layers []image.Layer
	// private says that the file is not the cache's, and so may be changed.
	private bool
}

// moveTo makes the drive hold these layers. No VM may have it open.
func (d *rootDrive) moveTo(ctx context.Context, layers []image.Layer) (err error) {
	held := len(d.layers)
	follows := d.path != "" && held <= len(layers) && hashLayers(layers[:held]) == hashLayers(d.layers)
	path := d.path
	switch {
	case follows && held == len(layers):
		return nil
	case follows && d.private:
		err = appendOrWrite(ctx, path, layers, held)
	case follows:
		path = d.cache.TempPath()
		err = derive(ctx, path, layers, d.path, held)
	default:
		d.drop()
		path, err = d.cache.File(stepcache.Drives, hashLayers(layers), func(path string) error { return d.write(ctx, path, layers) })
	}
	if path != d.path {
		d.drop()
	}
	d.path, d.layers, d.private = path, layers, follows
	if err != nil {
		d.drop()
	}
	return err
}

func (d *rootDrive) drop() {
	os.Remove(d.path)
	*d = rootDrive{cache: d.cache}
}

// write starts from the cached drive that has the most of the layers, if there is one.
func (d *rootDrive) write(ctx context.Context, path string, layers []image.Layer) error {
	for held := range slices.Backward(layers) {
		if from, found := d.cache.Find(stepcache.Drives, hashLayers(layers[:held])); found {
			defer os.Remove(from)
			return derive(ctx, path, layers, from, held)
		}
	}
	return writeRoot(ctx, path, layers)
}

// derive makes a drive of layers out of another, which holds the first few.
func derive(ctx context.Context, path string, layers []image.Layer, from string, held int) error {
	if err := sparse.Copy(path, from); err != nil {
		return err
	}
	return appendOrWrite(ctx, path, layers, held)
}

// appendOrWrite starts over if it cannot append, as to a damaged drive. A layer
// that is at fault then fails again, under its number in the whole image.
func appendOrWrite(ctx context.Context, path string, layers []image.Layer, held int) error {
	if rootfs.Append(ctx, path, rootfs.Layers(layers[held:])) == nil {
		return nil
	}
	os.Remove(path)
	return writeRoot(ctx, path, layers)
}

func writeRoot(ctx context.Context, path string, layers []image.Layer) error {
	_, err := rootfs.Write(ctx, path, rootfs.Layers(layers), rootfs.Options{})
	return err
}
