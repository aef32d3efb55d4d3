package local

import (
	"context"
	"os"
	"path/filepath"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry"
)

// PausedSize counts the files at the top of its directory. Its template's are below.
func (n *Node) PausedSize(_ context.Context, id string) (size int64) {
	files, _ := os.ReadDir(filepath.Join(n.Dirs.Paused(), id)) // it may have been resumed
	for _, file := range files {
		if info, err := file.Info(); err == nil {
			size += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
	}
	return size
}

// RemoveTemplate deletes a template from its store, and from the cache, where no
// tenant's limit would count it.
func (n *Node) RemoveTemplate(ctx context.Context, text string) error {
	if err := n.Untag(ctx, text); err != nil {
		return err
	}
	ref, _ := registry.ParseRef(text) // it was removed
	dropped, err := cache.Open(n.Dirs, config.Config{}).Drop(ref.Name())
	for _, d := range dropped {
		n.configs.Delete(d.String())
	}
	if err != nil {
		n.Log.Warn(text+" is left in the cache", "error", err)
	}
	return nil
}

// Untag deletes a tag, and the build that it named.
func (n *Node) Untag(ctx context.Context, text string) error {
	ref, err := registry.ParseRef(text)
	if err != nil {
		return err
	}
	settings, err := config.Load(n.Dirs)
	if err != nil {
		return err
	}
	store, err := registry.Open(ctx, ref, settings.Registry(n.Dirs, n.Log))
	if err != nil {
		return err
	}
	variants, err := registry.Variants(ctx, store, ref.TagOrDigest())
	if err != nil {
		return err
	}
	if _, err = registry.Remove(ctx, store, ref.TagOrDigest()); err != nil || ref.IsLocal() {
		return err
	}
	if _, err := registry.Remove(ctx, store, variants[0].Digest.String()); err != nil {
		n.Log.Warn(text+" is left for a prune", "error", err)
	}
	return nil
}
