package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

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

// Export writes a template's files and its config.json into dir, which it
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

// exported returns what an earlier export says that it left in dir, or nil.
func exported(dir string) *snapshotfmt.Bundle {
	raw, _ := os.ReadFile(filepath.Join(dir, exportedConfig))
	config, err := snapshotfmt.ParseConfig(raw)
	if err != nil {
		return nil
	}
	return snapshotfmt.BundleIn(dir, config)
}

// checkExportDir refuses to replace anything that could not be exported again.
func checkExportDir(ctx context.Context, dir string) error {
	var unchanged []string
	if old := exported(dir); old != nil && old.Verify(ctx) == nil {
		unchanged = append(old.Config.FileNames(), exportedConfig)
	}
	for _, name := range append(snapshotfmt.FileNames(), snapshotfmt.FileProject, exportedConfig) {
		if _, err := os.Lstat(filepath.Join(dir, name)); err == nil && !slices.Contains(unchanged, name) {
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
	names := append(bundle.Config.FileNames(), exportedConfig)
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
	if old := exported(dir); old != nil && old.Project != "" && bundle.Project == "" {
		if err := os.Remove(old.Project); err != nil && !errors.Is(err, os.ErrNotExist) {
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
