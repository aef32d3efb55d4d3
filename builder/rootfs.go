package builder

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/rootcache"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const rootfsCacheSize = 16 * units.GiB

// makeRootfs writes the image as ext4, unless an earlier build has.
func (b *build) makeRootfs(ctx context.Context) error {
	return b.stage(ctx, "rootfs", longStage, func(ctx context.Context, stage *Stage) error {
		defer b.source.bound(ctx)()
		layers, key := b.source.image.Layers, toolIdentity()+" "+b.kernel.Digest
		for _, layer := range layers {
			key += " " + layer.Digest.String()
		}
		cache := rootcache.Cache{Dir: filepath.Join(b.cacheDir, "rootfs"), Limit: rootfsCacheSize}
		b.rootfs = filepath.Join(b.work.Path, snapshotfmt.FileRootfs)
		written, cached := cache.Get(digest.FromString(key), b.rootfs)
		if !cached {
			var err error
			options := rootfs.Options{Inventory: true, Warn: func(text string) { b.warn("%s", text) }}
			if written, err = rootfs.Write(ctx, b.rootfs, rootfs.Layers(layers), options); err != nil {
				return err
			}
			if err := b.kernel.AppendLibrary(b.rootfs); err != nil {
				return fmt.Errorf("adding the kernel's modules: %w", err)
			}
			written.Size += b.kernel.LibrarySize
		}
		if err := b.searchFile("the image", b.rootfs); err != nil {
			return err
		}
		b.inventory, stage.Note = inventoryOf(written), units.FormatSize(written.Size)
		if cached {
			stage.Note += ", cached"
		} else if err := cache.Put(digest.FromString(key), b.rootfs, written, b.work.Path); err != nil {
			b.warn("the root filesystem was not cached: %v", err)
		}
		return nil
	})
}

func inventoryOf(written *rootfs.Result) *snapshotfmt.Inventory {
	inventory := &snapshotfmt.Inventory{Files: make([]snapshotfmt.InventoryFile, len(written.Files))}
	for i, file := range written.Files {
		inventory.Files[i] = snapshotfmt.InventoryFile(file)
	}
	for _, p := range written.Packages {
		inventory.Packages = append(inventory.Packages, snapshotfmt.Package(p))
	}
	return inventory
}
