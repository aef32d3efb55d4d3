package sparse_test

import (
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

func TestEveryStretchOfALayeredFile(t *testing.T) {
	const base, top, want = "abcdefghij", "0123456789", "0bc345ghi9"
	changed := []sparse.Range{{Offset: 0, Length: 1}, {Offset: 3, Length: 1}, {Offset: 4, Length: 2}, {Offset: 9, Length: 1}}
	file := &sparse.Layered{Base: strings.NewReader(base), Top: strings.NewReader(top), Changed: changed}
	for start := range int64(len(want)) {
		for end := start + 1; end <= int64(len(want)); end++ {
			r := sparse.Range{Offset: start, Length: end - start}
			got, err := io.ReadAll(io.NewSectionReader(file, r.Offset, r.Length))
			patched := []byte(top)
			for _, rest := range r.Without(changed) {
				copy(patched[rest.Offset:], base[rest.Offset:rest.End()])
			}
			if err != nil || string(got) != want[start:end] || string(patched) != top[:start]+want[start:end]+top[end:] {
				t.Errorf("%v reads as %q (%v), and patches to %q", r, got, err, patched)
			}
		}
	}
	slices.Reverse(changed)
	if got := sparse.Union(changed, 2); !slices.Equal(got, []sparse.Range{{Length: 6}, {Offset: 9, Length: 1}}) {
		t.Errorf("the union is %v", got)
	}
}
