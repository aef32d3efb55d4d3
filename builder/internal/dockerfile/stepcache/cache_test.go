package stepcache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func open(t *testing.T, dir string) *Cache {
	c, err := Open(t.Context(), dir)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestEvictionTakesTheLeastRecentlyUsedAndSparesRunningBuilds(t *testing.T) {
	const size = 64 << 10
	dir := t.TempDir()
	running, other := open(t, dir), open(t, dir)
	defer running.Close()
	held := map[string]string{}
	for age, key := range []string{"newest", "middle", "oldest"} {
		path, err := running.File(Drives, key, func(path string) error { return os.WriteFile(path, bytes.Repeat([]byte{1}, size), 0o600) })
		if err != nil {
			t.Fatal(err)
		}
		_ = os.Chtimes(path, time.Time{}, time.Now().Add(-time.Duration(age+1)*time.Hour))
		held[key] = path
	}
	other.Find(Drives, "oldest")
	other.Limits[Drives] = 2*size + size/2
	other.Close()

	for key, want := range map[string]bool{"newest": true, "middle": false, "oldest": true} {
		if _, kept := running.Find(Drives, key); kept != want {
			t.Errorf("%s: kept = %t, want %t", key, kept, want)
		}
		if data, err := os.ReadFile(held[key]); len(data) != size {
			t.Errorf("the running build lost %s: %v", key, err)
		}
	}
}

func TestWhatAKilledBuildWasWritingIsNeitherFoundNorKept(t *testing.T) {
	dir := t.TempDir()
	killed := open(t, dir)
	errKilled := errors.New("killed")
	_, _ = killed.File(Drives, "key", func(path string) error {
		_ = os.WriteFile(path, []byte("half"), 0o600)
		next := open(t, dir)
		defer next.Close()
		if _, found := next.Find(Drives, "key"); found {
			t.Error("a file was found while it was being written")
		}
		return errKilled
	})
	killed.Close()
	if left, _ := filepath.Glob(filepath.Join(dir, "v1/*/*")); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

func TestATruncatedLayerIsAMiss(t *testing.T) {
	c := open(t, t.TempDir())
	defer c.Close()
	l, err := c.WriteLayer(func(w io.Writer) error { _, err := w.Write(make([]byte, 1024)); return err })
	l.Keys = []string{"key"}
	if err := errors.Join(err, c.Keep(l)); err != nil {
		t.Fatal(err)
	}
	if got, found, _ := c.FindLayer(t.Context(), "key"); !found || !got.Empty() {
		t.Fatalf("got %+v, %t; want the empty layer", got, found)
	}
	_ = os.Truncate(l.path, 3)
	if _, found, _ := c.FindLayer(t.Context(), "key"); found {
		t.Error("a truncated layer was found")
	}
}

func FuzzManifest(f *testing.F) {
	seed, _ := encodeManifest([]Layer{{Keys: []string{"a", "b"}, Digest: emptyTar, DiffID: emptyTar, Size: 1}})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, raw []byte) {
		layers, err := decodeManifest(raw)
		if err != nil {
			return
		}
		merged := merge(layers)
		again, _ := encodeManifest(merged)
		if back, err := decodeManifest(again); err != nil || len(back) != len(merged) {
			t.Fatalf("%d layers came back as %d: %v", len(merged), len(back), err)
		}
	})
}
