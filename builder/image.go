package builder

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ImageOptions adjust WriteImage.
type ImageOptions struct {
	// Home stands in for $SBX_HOME.
	Home string
	// CacheDir is as in Options.
	CacheDir string
	// AllowEmulated and AllowOtherHost lift the refusals that they do on a host.
	AllowEmulated, AllowOtherHost bool
	// Log gets progress.
	Log io.Writer
}

// WrittenImage describes the result of WriteImage.
type WrittenImage struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
	// Size is that of its one layer, compressed.
	Size int64 `json:"size"`
}

// WriteImage writes a template's files and settings to dest, which package image
// names, as an ordinary OCI image. Part of those files is on a disk that a guest
// wrote, which the host never parses, so they are read through a clone.
func WriteImage(ctx context.Context, ref registry.Ref, dest string, opts ImageOptions) (*WrittenImage, error) {
	if err := image.CheckDestination(dest); err != nil {
		return nil, mark(err, ErrInvalid)
	}
	j, err := newJob(ctx, opts.Home, opts.CacheDir, opts.Log, nil)
	if err != nil {
		return nil, err
	}
	j.result.Ref = ref
	written, err := j.writeImage(ctx, dest, opts)
	_, err = j.finish(err)
	return written, err
}

func (j *job) writeImage(ctx context.Context, dest string, opts ImageOptions) (*WrittenImage, error) {
	spec, lease, err := j.acquire(ctx, opts)
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	// What on_restore makes is one clone's own, and must not be in an image.
	config := *spec.Bundle.Config
	config.OnRestore, spec.Bundle.Config = nil, &config

	var layer image.Layer
	err = j.stage(ctx, "export", longStage, func(ctx context.Context, _ *Stage) error {
		return j.withClone(ctx, "export", spec, func(c *clone) (err error) {
			layer, err = gzipLayer(filepath.Join(j.work.Path, "layer"), func(w io.Writer) error {
				// With its processes ended, no file changes while it is read.
				if err := c.Flush(ctx, 0, 0); err != nil {
					return c.explain(err)
				}
				return c.explain(c.ExportRoot(ctx, w))
			})
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	written := &WrittenImage{Name: dest, Size: layer.Size}
	err = j.stage(ctx, "write", longStage, func(ctx context.Context, _ *Stage) error {
		img, err := image.New(imageConfig(&config), []image.Layer{layer})
		if err == nil {
			img, err = img.WithSettings(imageSettings(config.Process))
		}
		if err == nil {
			written.Digest, err = image.WriteVia(ctx, dest, img, j.stores.images)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return written, nil
}

// acquire gets the job's template from this host's cache, as a run would.
func (j *job) acquire(ctx context.Context, opts ImageOptions) (spec launch.Spec, lease *cache.Lease, err error) {
	config := j.stores.config
	keys, err := sign.LoadKeys(config.Keys...)
	if err != nil {
		return spec, nil, err
	}
	overrides := platform.Overrides{AllowEmulated: opts.AllowEmulated || config.AllowEmulated, AllowOtherHost: opts.AllowOtherHost || config.AllowOtherHost, Jail: config.Jail}
	bar := j.bar("downloading")
	defer bar.Finish()
	lease, err = cache.Open(j.dirs, config).Acquire(ctx, j.result.Ref, cache.Options{
		Refresh: true, Keys: keys, Progress: bar.Update, Log: logging.New(j.log.Printf),
		Accept: func(p snapshotfmt.Platform) (err error) {
			spec.Driver, err = platform.Match(j.dirs, p, overrides)
			return err
		},
	})
	if err == nil {
		spec.Bundle, spec.Digest = lease.Bundle, lease.Digest
	}
	return spec, lease, err
}

// gzipLayer stores the tar that fill writes. Unlike zstd, every runtime reads gzip.
func gzipLayer(path string, fill func(io.Writer) error) (image.Layer, error) {
	file, err := os.Create(path)
	if err != nil {
		return image.Layer{}, err
	}
	defer file.Close()
	stored, plain := digest.SHA256.Digester(), digest.SHA256.Digester()
	buffered := bufio.NewWriterSize(io.MultiWriter(file, stored.Hash()), 256<<10)
	compressed := gzip.NewWriter(buffered)
	if err := cmp.Or(fill(io.MultiWriter(compressed, plain.Hash())), compressed.Close(), buffered.Flush()); err != nil {
		return image.Layer{}, fmt.Errorf("reading the clone's files: %w", err)
	}
	size, err := file.Seek(0, io.SeekCurrent)
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerGzip, Digest: stored.Digest(), Size: size}
	return image.FileLayer(path, desc, plain.Digest()), err
}

func imageConfig(c *snapshotfmt.Config) ocispec.Image {
	return ocispec.Image{
		Created:  &c.Created,
		Platform: ocispec.Platform{OS: "linux", Architecture: c.Platform.Arch},
		History:  []ocispec.History{{Created: &c.Created, CreatedBy: "sbxbuild image " + c.Name}},
	}
}
