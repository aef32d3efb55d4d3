package scratch_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
)

func TestEachClaimIsPrivateAndWhole(t *testing.T) {
	dir := t.TempDir()
	template, spares := filepath.Join(dir, "template"), filepath.Join(dir, "spares")
	content := bytes.Repeat([]byte("warm"), 1<<19)
	if err := os.WriteFile(template, content, 0o400); err != nil {
		t.Fatal(err)
	}
	if err := scratch.Refill(spares, template); err != nil {
		t.Fatal(err)
	}
	var group errgroup.Group
	for i := range 8 { // more than there are spares
		group.Go(func() error {
			disk := filepath.Join(dir, strconv.Itoa(i))
			if err := scratch.Take(spares, template, disk); err != nil {
				return err
			}
			if got, _ := os.ReadFile(disk); !bytes.Equal(got, content) {
				t.Errorf("disk %d differs from the template", i)
			}
			if err := os.WriteFile(disk, []byte("used"), 0o600); err != nil {
				return err
			}
			return scratch.Refill(spares, template)
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	if got, _ := os.ReadFile(template); !bytes.Equal(got, content) {
		t.Error("a clone changed the template")
	}
}

// A copy that ran into the end of a disk would kill guests, and then remove the evidence.
func TestSparesLeaveALowDiskToGuests(t *testing.T) {
	for size, want := range map[int64]int{3 * units.MiB: 0, 64 * units.MiB: 0, units.GiB + 5*units.MiB: 1, 2 * units.GiB: 2} {
		disk := storetest.NewDisk(t, size)
		if !disk.Small {
			t.Skip("no tmpfs can be mounted here")
		}
		template, spares := filepath.Join(disk.Dir, "template"), filepath.Join(disk.Dir, "spares")
		fatal.If(t, os.WriteFile(template, bytes.Repeat([]byte("warm"), 1<<19), 0o400))
		err := scratch.Refill(spares, template)
		if made, _ := os.ReadDir(spares); err != nil || len(made) != want {
			t.Errorf("on %s: %d spares and error %v, want %d and none", units.FormatSize(size), len(made), err, want)
		}
	}
}
