package kernel

import (
	"context"
	"io/fs"
	"path/filepath"

	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

// linuxKitModules is where LinuxKit's kernel images keep their modules.
const linuxKitModules = "kernel.tar"

func (l *loader) fromImage(ctx context.Context, name string) (*Kernel, error) {
	img, err := image.Open(ctx, name, image.Options{Registry: l.images})
	if err != nil {
		return nil, err
	}
	return l.cached(ctx, img.Digest, func(tmp string) (packed, error) {
		l.log.Info("unpacking the kernel in " + name)
		tree, err := rootfs.Load(ctx, filepath.Dir(tmp), rootfs.Layers(img.Layers))
		if err != nil {
			return packed{}, err
		}
		defer tree.Close()
		if err := (&extraction{dir: tmp}).fromFS(ctx, tree); err != nil {
			return packed{}, err
		}
		return findIn(tmp)
	})
}

func (e *extraction) fromFS(ctx context.Context, tree fs.FS) error {
	return fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || !isWanted(name) && name != linuxKitModules {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		f, err := tree.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		if name == linuxKitModules {
			return e.fromTar(ctx, f)
		}
		return e.write(name, info.Size(), f)
	})
}
