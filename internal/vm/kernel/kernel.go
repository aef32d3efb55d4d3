// Package kernel turns a kernel as it is distributed into what a VMM boots: an
// uncompressed image, and an initramfs with the modules that a guest needs.
package kernel

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/registry"
)

// A cache entry is a directory with these in it.
const (
	imageFile   = "vmlinux"
	recordFile  = "kernel.json"
	modulesDir  = "modules"
	libraryFile = "library.ext4"
)

// cacheVersion changes with the layout of an entry.
const cacheVersion = 2

// Kernel is an unpacked kernel. Its Path is itself a source that Load accepts,
// modules included.
type Kernel struct {
	Path    string `json:"-"`
	Release string `json:"release"`
	Digest  string `json:"digest"` // of the image and its modules
	// Modules are the file names of the unpacked modules, in load order.
	Modules []string `json:"modules"`
	// LibrarySize is that of the filesystem of modules that load on demand, or 0.
	LibrarySize int64 `json:"librarySize,omitempty"`
}

// loader carries the settings of one Load.
type loader struct {
	dir     string
	modules []string
	log     *slog.Logger
	// images says how to reach a registry.
	images registry.Options
}

// Load returns the kernel in source, unpacking it into cacheDir the first
// time. A source is a vmlinux, a vmlinuz with its modules nearby, a directory
// that holds both, a .deb or an OCI image. An empty one stands for $SBX_KERNEL,
// else for the distribution's package.
func Load(ctx context.Context, source, cacheDir string, log *slog.Logger) (*Kernel, error) {
	return LoadVia(ctx, source, cacheDir, registry.Options{}, log)
}

// LoadVia is Load with settings for reaching the registry of an image.
func LoadVia(ctx context.Context, source, cacheDir string, images registry.Options, log *slog.Logger) (*Kernel, error) {
	return load(ctx, cmp.Or(source, os.Getenv("SBX_KERNEL")), cacheDir, nil, images, log)
}

// LoadWith is Load with more modules than a guest needs. It ignores $SBX_KERNEL.
func LoadWith(ctx context.Context, source, cacheDir string, extra []string, log *slog.Logger) (*Kernel, error) {
	return load(ctx, source, cacheDir, extra, registry.Options{}, log)
}

func load(ctx context.Context, source, cacheDir string, extra []string, images registry.Options, log *slog.Logger) (*Kernel, error) {
	dir, err := filepath.Abs(cacheDir)
	if err != nil {
		return nil, err
	}
	l := &loader{dir, slices.Concat(guestModules(), extra), cmp.Or(log, logging.Discard), images}
	if source == "" {
		return l.fromDistribution(ctx)
	}
	k, err := l.fromSource(ctx, source)
	if err != nil {
		return nil, fmt.Errorf("kernel %s: %w", source, err)
	}
	return k, nil
}

func (l *loader) entry(identity string) string {
	key := digest.FromString(fmt.Sprint(cacheVersion, l.modules, identity))
	return filepath.Join(l.dir, key.Encoded()[:32])
}

// cached returns the entry for identity. If there is none, it makes one from
// what fetch finds, which may use tmp for its files.
func (l *loader) cached(ctx context.Context, identity string, fetch func(tmp string) (packed, error)) (*Kernel, error) {
	entry := l.entry(identity)
	if k, err := readEntry(entry); err == nil {
		return k, nil
	}
	if err := os.MkdirAll(l.dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := flock.Wait(ctx, l.dir, 0, nil)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if k, err := readEntry(entry); err == nil {
		return k, nil
	}
	// Under the lock, whatever is here was left by a run that was killed.
	work := filepath.Join(l.dir, "unpacking")
	defer os.RemoveAll(work)
	tmp, staged := filepath.Join(work, "source"), filepath.Join(work, "entry")
	err = errors.Join(os.RemoveAll(work), os.RemoveAll(entry), os.MkdirAll(tmp, 0o755), os.MkdirAll(filepath.Join(staged, modulesDir), 0o755))
	if err != nil {
		return nil, err
	}
	found, err := fetch(tmp)
	if err != nil {
		return nil, err
	}
	if err := l.unpack(found, staged); err != nil {
		return nil, err
	}
	if err := os.Rename(staged, entry); err != nil {
		return nil, err
	}
	return readEntry(entry)
}

func readEntry(dir string) (*Kernel, error) {
	k := &Kernel{Path: filepath.Join(dir, imageFile)}
	if err := atomicfile.ReadJSON(filepath.Join(dir, recordFile), k); err != nil {
		return nil, err
	}
	if _, err := digest.Parse(k.Digest); err != nil {
		return nil, err
	}
	_, err := os.Stat(k.Path)
	return k, err
}

// packed is a kernel as it was found.
type packed struct {
	image string
	// roots are the trees in which its modules may be.
	roots []string
}

// unpack writes a cache entry into dir.
func (l *loader) unpack(p packed, dir string) error {
	image, err := readImage(p.image)
	if err != nil {
		return err
	}
	k := Kernel{Release: releaseOf(image)}
	if k.Release == "" {
		return fmt.Errorf("%s is a program, but not a Linux kernel", filepath.Base(p.image))
	}
	modules := new(moduleTree)
	if tree := findModules(p, k.Release); tree == "" {
		l.log.Info(fmt.Sprintf("kernel %s came with no modules, so it must have %s built in", k.Release, strings.Join(essentialModules(), ", ")))
	} else if modules, err = readModules(tree, l.modules); err != nil {
		return err
	}
	sum := digest.SHA256.Digester()
	files := map[string][]byte{imageFile: image}
	sum.Hash().Write(image)
	for i, m := range modules.boot {
		name := fmt.Sprintf("%02d-%s.ko", i, m.name)
		k.Modules = append(k.Modules, name)
		files[filepath.Join(modulesDir, name)] = m.code
		sum.Hash().Write(m.code)
	}
	if len(modules.later) > 0 {
		if k.LibrarySize, err = writeLibrary(filepath.Join(dir, libraryFile), modules); err != nil {
			return fmt.Errorf("writing its modules: %w", err)
		}
	}
	for _, m := range modules.later {
		sum.Hash().Write(m.code)
	}
	k.Digest = sum.Digest().String()
	if files[recordFile], err = json.Marshal(k); err != nil {
		return err
	}
	for name, data := range files {
		if err := atomicfile.WriteBytes(filepath.Join(dir, name), data); err != nil {
			return err
		}
	}
	return nil
}
