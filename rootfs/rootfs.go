// Package rootfs flattens the layers of an OCI image into one file tree and
// writes it as ext4, in one pass, with no privileges and nothing unpacked on
// the host. Where runtimes disagree about a layer, it does what umoci does.
package rootfs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// Limits on an image. Passing one gives an error that wraps ErrLimit.
const (
	MaxLayers   = 1024
	MaxFiles    = 1_000_000 // names in the tree at any time
	MaxEntries  = 8_000_000 // in all layers together
	MaxPath     = 4096      // bytes, before and after following symlinks
	MaxMetadata = 128 << 20 // bytes of names, symlink targets and extended attributes; and of an inventory's paths
	MaxUnpacked = 128 << 30 // bytes of all layers together, holes included
)

// ErrLimit marks an image that is over one of the limits.
var ErrLimit = errors.New("over the limit")

// Layer is a tar archive: plain, or compressed with gzip or zstd.
type Layer interface {
	// Open starts reading the archive. It is always read to its end, so an error
	// in place of io.EOF, such as a wrong digest, fails the conversion.
	Open() (io.ReadCloser, error)
}

// Layers converts a slice of any type of layer.
func Layers[L Layer](layers []L) []Layer {
	out := make([]Layer, len(layers))
	for i, l := range layers {
		out[i] = l
	}
	return out
}

// Options adjust Write.
type Options struct {
	// Free is the least free space. With any, the result is an ordinary writable
	// disk with a journal. With none it is as small as can be, to be read only.
	Free int64
	// Inventory asks for the Files and Packages of the Result.
	Inventory bool
	// Warn, if set, is told of what was converted but may surprise the author.
	Warn func(string)
}

// Result describes a filesystem that was written.
type Result struct {
	Size     int64     `json:"size"`
	Files    []File    `json:"files,omitempty"`    // sorted by path, without the root
	Packages []Package `json:"packages,omitempty"` // sorted by name
}

// Write replaces path with an ext4 filesystem made of layers, the lowest first.
// The same layers and options give the same bytes. On failure path is untouched.
func Write(ctx context.Context, path string, layers []Layer, opts Options) (*Result, error) {
	var result Result
	err := atomicfile.Write(path, func(file *os.File) error {
		store, err := ext4.NewWriter(file, ext4.Options{Free: opts.Free, Journal: opts.Free > 0})
		if err != nil {
			return err
		}
		f := newFlattener(store, opts)
		if err := f.flatten(ctx, layers); err != nil {
			return err
		}
		if opts.Inventory {
			if result.Files, err = f.files(); err != nil {
				return err
			}
			result.Packages = f.packages()
		}
		if opts.Free > 0 && f.root.Children["lost+found"] == nil {
			f.root.Children["lost+found"] = &ext4.Node{Mode: fs.ModeDir | 0o700}
		}
		result.Size, err = store.Finish(f.root)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &result, nil
}
