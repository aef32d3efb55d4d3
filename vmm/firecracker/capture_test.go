package firecracker_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
	"github.com/sbxkit/sbxkit/vmm/internal/vmmtest"
)

func trackedClone(t *testing.T, version, quirk string) (*vmmtest.Guest, vmm.Capturer) {
	driver := fakeDriver(t, version, quirk)
	spec := save(t, vmmtest.Start(t, driver, bootSpec(t)))
	spec.Restore.TrackChanges = true
	g := vmmtest.Start(t, driver, spec)
	return g, g.VM.(vmm.Capturer)
}

func TestEveryCaptureIsWhole(t *testing.T) {
	for quirk, fulls := range map[string]int{"": 0, "loses": 1} {
		g, vm := trackedClone(t, "1.16.1", quirk)
		var want []vmm.Range
		for n := 1; n <= 5; n++ {
			want = append(want, vmm.Range{Offset: int64(2 * n * 4096), Length: 4096})
			pages := filepath.Join(t.TempDir(), "pages")
			fatal.If(t, vm.Freeze(t.Context()))
			changes, err := vm.Save(t.Context(), pages, pages+".state")
			channel, thawErr := vm.Thaw(t.Context())
			fatal.If(t, thawErr)
			channel.Close()
			if quirk == "loses" && n == 2 {
				refused(t, err, "sync_all")
				continue
			}
			if fatal.If(t, err); n >= 4 { // the earlier ones are given up
				got, err := changes(t.Context())
				fatal.If(t, err)
				data, _ := os.ReadFile(pages)
				for i, r := range want {
					if !slices.Equal(got, want) || bytes.Count(data[r.Offset:r.End()], []byte{byte(i + 1)}) != 4096 {
						t.Fatalf("capture %d of a fake that %q has %v, and lacks page %d", n, quirk, got, i+1)
					}
				}
			}
			fatal.If(t, os.Remove(pages))
		}
		if got := strings.Count(g.Stop(), `"Full"`); got != fulls {
			t.Errorf("a fake that %q was asked for %d Full snapshots", quirk, got)
		}
	}
}

func TestAnOldFirecrackerRestoresButDoesNotCapture(t *testing.T) {
	g, vm := trackedClone(t, "1.15.1", "")
	refused(t, vm.Freeze(t.Context()), "1.15.1", "1.16.1 or later")
	g.Expect(`"echo"`, "greeting")
}

func TestWritesAreLoggedOnlyForASnapshot(t *testing.T) {
	firecracker.PretendSwap(t)
	for _, never := range []bool{false, true} {
		spec := bootSpec(t)
		spec.Boot.NeverSaved = never
		contains(t, vmmtest.Start(t, fakeDriver(t, "1.16.1", ""), spec).Stop(), fmt.Sprintf(`"track_dirty_pages":%v`, !never))
	}
}
