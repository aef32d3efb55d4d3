package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// exportedConfig is written last, so it marks a whole export.
const exportedConfig = "config.json"

// ExportOptions adjust Export.
type ExportOptions struct {
	// Force replaces files in the directory that are not an unchanged export.
	Force bool
}

// Export writes a template's four files and its config.json into dir, which it
// creates, for other programs to use and change. It works for a template that
// this host cannot restore, and with the store down for one that is cached.
func (h *Host) Export(ctx context.Context, ref, dir string, opts ExportOptions) (*Template, error) {
	if !opts.Force {
		if err := checkExportDir(ctx, dir); err != nil {
			return nil, err
		}
	}
	lease, stale, err := h.acquireLatest(ctx, ref, cache.Options{AnyPlatform: true})
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	if err := copyBundle(ctx, dir, &lease.Bundle); err != nil {
		return nil, fmt.Errorf("exporting %s: %w", ref, err)
	}
	return describeLease(ref, lease, stale), nil
}

// checkExportDir refuses to replace anything that could not be exported again.
func checkExportDir(ctx context.Context, dir string) error {
	raw, _ := os.ReadFile(filepath.Join(dir, exportedConfig))
	if config, err := snapshotfmt.ParseConfig(raw); err == nil && snapshotfmt.BundleIn(dir, config).Verify(ctx) == nil {
		return nil
	}
	for _, name := range append(snapshotfmt.FileNames(), exportedConfig) {
		if _, err := os.Lstat(filepath.Join(dir, name)); err == nil {
			return fmt.Errorf("%s exists, and is not part of an unchanged export: choose another directory, or pass --force",
				filepath.Join(dir, name))
		}
	}
	return nil
}

// copyBundle gives the files their names only when all have been copied.
func copyBundle(ctx context.Context, dir string, bundle *snapshotfmt.Bundle) error {
	config, err := json.MarshalIndent(bundle.Config, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	files := map[string]*atomicfile.File{}
	names := append(snapshotfmt.FileNames(), exportedConfig)
	for _, name := range names {
		f, err := atomicfile.Create(dir)
		if err != nil {
			return err
		}
		defer f.Close()
		if files[name] = f; name == exportedConfig {
			_, err = f.Write(append(config, '\n'))
		} else {
			err = sparse.Copy(f.Path(), bundle.Path(name))
		}
		if err := errors.Join(err, f.Chmod(0o644), ctx.Err()); err != nil {
			return err
		}
	}
	for _, name := range names {
		if err := files[name].Replace(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}
