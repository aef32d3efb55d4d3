package cache

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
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
			for _, name := range e.files() {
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

// vetLenders hashes the entries that the plan draws on, since a lazy start
// serves their pages before the result can be checked. Each is hashed once in its
// life. If one fails, the plan is made again with none.
func (e *entry) vetLenders(ctx context.Context, log *slog.Logger) error {
	err := e.locked(ctx, func() error {
		var p plan
		if !readJSON(e.path(planFile), &p) || p.Hashed || len(p.Shared)+len(p.Seeds) == 0 {
			return nil
		}
		digests, err := e.cache.digests()
		if err != nil {
			return err
		}
		shared, seeds := p.Shared, len(p.Seeds)
		for _, d := range digests {
			lender, err := e.cache.openEntry(d)
			if err != nil {
				continue
			}
			rest := slices.DeleteFunc(slices.Clone(shared), func(name string) bool { return e.shares(name, lender) })
			isSeed := slices.Contains(p.Seeds, d)
			if (isSeed || len(rest) < len(shared)) && lender.hashed(ctx, log) {
				if shared = rest; isSeed {
					seeds--
				}
			}
			lender.close()
		}
		if p.Hashed = len(shared)+seeds == 0; p.Hashed {
			return atomicfile.WriteJSON(e.path(planFile), p)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return e.empty()
	})
	if err != nil {
		return err
	}
	return e.prepare(ctx, nil)
}

func (e *entry) shares(name string, other *entry) bool {
	ours, err := os.Stat(e.path(name))
	theirs, theirErr := os.Stat(other.path(name))
	return err == nil && theirErr == nil && os.SameFile(ours, theirs) &&
		e.manifest.Template.Files[name] == other.manifest.Template.Files[name]
}

// hashed reports whether the entry is whole and its files match its config. It
// empties one whose files do not.
func (e *entry) hashed(ctx context.Context, log *slog.Logger) (sound bool) {
	if !e.whole() {
		return false
	}
	err := e.locked(ctx, func() error {
		var state wholeState
		if !e.whole() || !readJSON(e.path(wholeFile), &state) {
			return nil
		}
		if sound = state.Hashed; sound {
			return nil
		}
		err := e.bundle().Verify(ctx)
		if errors.Is(err, snapshotfmt.ErrCorrupt) {
			return errors.Join(err, e.empty())
		}
		if sound = err == nil; !sound {
			return err
		}
		state.Hashed = true
		return atomicfile.WriteJSON(e.path(wholeFile), state)
	})
	if err != nil && ctx.Err() == nil {
		log.Warn("hashing the cached copy of "+e.manifest.Template.Name, "error", err)
	}
	return sound
}
