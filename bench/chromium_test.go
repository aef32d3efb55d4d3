package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// variants has the references of those built in this run. With no base each
// build is a new template, which would no longer match its exported files.
var variants = map[string]string{}

// chromiumVariant builds the Chromium template with one line of one of its
// files replaced.
func chromiumVariant(b *testing.B, name, file, old, replacement string) string {
	if ref, ok := variants[name]; ok {
		return ref
	}
	dir := filepath.Join(b.TempDir(), name)
	fatal.If(b, os.CopyFS(dir, os.DirFS("../templates/chromium")))
	text, err := os.ReadFile(filepath.Join(dir, file))
	if fatal.If(b, err); !strings.Contains(string(text), old) {
		b.Fatalf("%s has no %q", file, old)
	}
	fatal.If(b, os.WriteFile(filepath.Join(dir, file), []byte(strings.Replace(string(text), old, replacement, 1)), 0o644))
	variants[name] = build(b, name+":latest", dir, "--from", baseImage(b, "chromium"), "--no-base")
	return variants[name]
}

// chromiumRebuilt ran every step again, as a nightly job on an empty runner does.
func chromiumRebuilt(b *testing.B) string {
	return chromiumVariant(b, "chromium-rebuilt", "Dockerfile", "\nRUN ", "\nENV NIGHT=2\nRUN ")
}

// built is a template in benchHome.
type built struct {
	*snapshotfmt.Template
	dir    string
	bundle *snapshotfmt.Bundle
	hot    snapshotfmt.HotSet
	stats  snapshotfmt.Stats
}

func openBuilt(b *testing.B, ref string) *built {
	store := storeAt(b, ref)
	raw, err := store.ReadManifest(b.Context(), store.Ref().Tag)
	fatal.If(b, err)
	t := &built{dir: exported(b, ref)}
	t.Template, err = snapshotfmt.Open(b.Context(), store, raw)
	fatal.If(b, err)
	t.bundle = snapshotfmt.BundleIn(t.dir, t.Config)
	t.hot, err = t.Hot(b.Context())
	fatal.If(b, err)
	t.stats, err = t.Stats(b.Context())
	fatal.If(b, err)
	return t
}

func storeAt(b *testing.B, ref string) registry.Store {
	dirs, err := home.Find(benchHome)
	fatal.If(b, err)
	parsed, err := registry.ParseRef(ref)
	fatal.If(b, err)
	store, err := registry.Open(b.Context(), parsed, registry.Options{LocalDir: dirs.Store()})
	fatal.If(b, err)
	return store
}

// tarZst returns an archive of the four files, made once.
func (t *built) tarZst(b *testing.B) string {
	path := t.dir + ".tar.zst"
	if _, err := os.Stat(path); err != nil {
		shell(b, `tar -C "$1" --sparse -c "${@:3}" | zstd -q -3 -T0 -o "$2"`, append([]string{t.dir, path}, snapshotfmt.FileNames()...)...)
	}
	return path
}

func sizeOf(b *testing.B, path string) int64 {
	info, err := os.Stat(path)
	fatal.If(b, err)
	return info.Size()
}

// boundHeap adds the most that the heap held while do ran, garbage included.
func boundHeap(b *testing.B, what string, limit int64, do func()) {
	peak := peakHeap(do)
	bound(b, what, units.FormatSize(peak), units.FormatSize(limit), peak <= limit)
}
