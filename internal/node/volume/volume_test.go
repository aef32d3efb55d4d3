package volume_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func open(t *testing.T, dir, name string, size int64) *volume.Volume {
	t.Helper()
	v, err := volume.Open(dir, name, size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { v.Lock.Close() })
	return v
}

func list(t *testing.T, dir string) []volume.Info {
	t.Helper()
	volumes, err := volume.List(dir)
	if err != nil {
		t.Fatal(err)
	}
	return volumes
}

func TestLife(t *testing.T) {
	dir := t.TempDir() + "/volumes"
	if got := list(t, dir); len(got) != 0 {
		t.Errorf("at first: %+v", got)
	}
	v := open(t, dir, "app", 0)
	testimage.Fsck(t, v.Path)
	if !strings.Contains(testimage.Debugfs(t, v.Path, "stats -h"), "has_journal") {
		t.Error("it has no journal")
	}
	open(t, dir, "app.v1", 8<<20).Lock.Close()
	got := list(t, dir)
	if len(got) != 2 || got[0].Name != "app" || !got[0].InUse || got[0].Size != volume.DefaultSize || got[0].Occupied > 1<<20 || got[1].InUse {
		t.Errorf("the list is %+v", got)
	}
	if err := volume.Remove(dir, "app"); !errors.Is(err, volume.ErrInUse) {
		t.Errorf("removing it in use: %v", err)
	}
	v.Lock.Close()
	open(t, dir, "app", 8<<20).Lock.Close()
	if list(t, dir)[0].Size != volume.DefaultSize {
		t.Error("it was made again")
	}
	if first, second := volume.Remove(dir, "app"), volume.Remove(dir, "app"); first != nil || !errors.Is(second, volume.ErrNotFound) || len(list(t, dir)) != 1 {
		t.Errorf("removing it twice: %v; %v", first, second)
	}
}

func TestOneWriter(t *testing.T) {
	dir := t.TempDir()
	var writers atomic.Int32
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if v, err := volume.Open(dir, "v", 8<<20); err == nil {
				writers.Add(1)
				t.Cleanup(func() { v.Lock.Close() })
			} else if !errors.Is(err, volume.ErrInUse) {
				t.Error(err)
			}
		})
	}
	if wg.Wait(); writers.Load() != 1 {
		t.Errorf("%d writers", writers.Load())
	}
}

func TestTheLockDiesWithItsLastHolder(t *testing.T) {
	dir := t.TempDir()
	v := open(t, dir, "v", 8<<20)
	holder := exec.CommandContext(t.Context(), "sleep", "600")
	holder.ExtraFiles = []*os.File{v.Lock}
	if err := errors.Join(holder.Start(), v.Lock.Close()); err != nil {
		t.Fatal(err)
	}
	if !list(t, dir)[0].InUse {
		t.Error("the child does not hold it")
	}
	_, _ = holder.Process.Kill(), holder.Wait()
	open(t, dir, "v", 0)
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"", ".", "..", "../x", "a/b", "-rf", "a b", "é", strings.Repeat("n", 65)} {
		if _, err := volume.Open(dir, name, 0); err == nil || volume.Remove(dir, name) == nil {
			t.Errorf("%q passed", name)
		}
	}
	if _, err := volume.Open(dir, "tiny", 1); err == nil || len(list(t, dir)) != 0 {
		t.Errorf("a volume of one byte: %v", err)
	}
	if err := os.WriteFile(dir+"/later.v2.ext4", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := volume.Open(dir, "later", 0); err == nil || !strings.Contains(err.Error(), "format 2") || len(list(t, dir)) != 1 {
		t.Errorf("a later format: %v", err)
	}
}

// Every release must pass this with the fixture as it is.
func TestOpensFormat1(t *testing.T) {
	dir := t.TempDir()
	if out, err := exec.Command(testimage.Tool(t, "tar"), "-C", dir, "-xzf", "../../../testdata/format-1/volumes.tar.gz").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	v := open(t, dir, "notes", 0)
	testimage.Fsck(t, v.Path)
	if got := testimage.Debugfs(t, v.Path, "cat /note"); got != "kept since format 1\n" {
		t.Errorf("the note is %q", got)
	}
}
