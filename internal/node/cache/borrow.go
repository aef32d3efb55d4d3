package cache

import (
	"cmp"
	"os"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// mostSeeds bounds the indexes that a pull reads. Last night's build has nearly
// all that any other has.
const mostSeeds = 3

// borrow links in the files that other entries have too, and picks the entries
// that have the most packs in common with this one.
func (e *entry) borrow(allowed func(*entry) bool) (shared []string, seeds []digest.Digest) {
	common := make(map[digest.Digest]int64)
	digests, _ := e.cache.digests() // with none, everything is downloaded
	for _, d := range digests {
		other, err := e.cache.openEntry(d)
		if err != nil {
			continue
		}
		if other.whole() && allowed(other) {
			for _, name := range snapshotfmt.FileNames() {
				same := other.manifest.Template.Files[name] == e.manifest.Template.Files[name]
				if same && !slices.Contains(shared, name) && os.Link(other.path(name), e.path(name)) == nil {
					shared = append(shared, name)
				}
			}
			if common[d] = commonPackBytes(e.manifest, other.manifest); common[d] > 0 {
				seeds = append(seeds, d)
			}
		}
		other.close()
	}
	slices.SortStableFunc(seeds, func(a, b digest.Digest) int { return cmp.Compare(common[b], common[a]) })
	return shared, seeds[:min(len(seeds), mostSeeds)]
}

func commonPackBytes(a, b *snapshotfmt.Manifest) (size int64) {
	inB := make(map[digest.Digest]bool)
	for _, layer := range b.Layers {
		inB[layer.Digest] = true
	}
	for _, layer := range a.Layers {
		if layer.MediaType == snapshotfmt.MediaTypePack && inB[layer.Digest] {
			size += layer.Size
		}
	}
	return size
}
