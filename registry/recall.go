package registry

import (
	"context"
	"os"
	"path/filepath"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// recalledManifest is originManifest with the help of Options.ManifestDir. A
// file there is used only if the registry gives its digest, so it may be stale,
// damaged or another's. That lets names share files, which bounds their number.
func (r *repository) recalledManifest(ctx context.Context, tagOrDigest string) (backend.Manifest, error) {
	if r.oci() == nil || r.opts.ManifestDir == "" {
		return r.originManifest(ctx, tagOrDigest)
	}
	path := filepath.Join(r.opts.ManifestDir, digest.FromString(r.ref.at(tagOrDigest).String()).Encoded()[:3])
	data, _ := os.ReadFile(path)
	last, err := backend.NewManifest(data)
	if err == nil {
		r.oci().Remember(tagOrDigest, last)
	}
	m, err := r.originManifest(ctx, tagOrDigest)
	if err == nil && m.Digest != last.Digest && os.MkdirAll(r.opts.ManifestDir, 0o700) == nil {
		_ = atomicfile.WriteUnflushed(path, m.Data) // the next read is a GET, then
	}
	return m, err
}
