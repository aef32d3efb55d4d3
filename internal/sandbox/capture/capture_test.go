package capture

import (
	"bytes"
	"os"
	"testing"

	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestInheritKeepsNewPagesAndAddsTheRest(t *testing.T) {
	const page = snapshotfmt.PageSize
	rapid.Check(t, func(rt *rapid.T) {
		want := make([]byte, 16*page)
		draw := func(mark byte) *Capture {
			c, pages := &Capture{Dir: t.TempDir()}, make([]byte, len(want))
			for i, changed := range rapid.SliceOfN(rapid.Bool(), 16, 16).Draw(rt, "changed") {
				if changed {
					c.Changed = sparse.Union(append(c.Changed, sparse.Range{Offset: int64(i * page), Length: page}), 0)
					pages[i*page], want[i*page] = mark, mark
				}
			}
			if err := os.WriteFile(c.Path(snapshotfmt.FileMemory), pages, 0o600); err != nil {
				rt.Fatal(err)
			}
			return c
		}
		parent, child := draw(1), draw(2)
		err := child.Inherit(parent)
		pages, _ := os.ReadFile(child.Path(snapshotfmt.FileMemory))
		got := make([]byte, len(want))
		for _, r := range child.Changed {
			copy(got[r.Offset:r.End()], pages[r.Offset:])
		}
		if err != nil || !bytes.Equal(got, want) {
			rt.Fatalf("the memory differs: %v", err)
		}
	})
}
