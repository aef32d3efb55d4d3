package scratch_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/node/scratch"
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
