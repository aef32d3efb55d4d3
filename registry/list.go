package registry

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
)

// Entry is a manifest in a store that has a tag.
type Entry struct {
	Ref    Ref           `json:"ref"` // by digest
	Digest digest.Digest `json:"digest,omitempty"`
	// Tags are those that people chose.
	Tags     []string  `json:"tags"`
	BuildTag string    `json:"buildTag,omitempty"`
	Pushed   time.Time `json:"pushed,omitzero"`
	// Size counts the blobs that it shares with others in full.
	Size int64 `json:"size"`
	// Signed says that it has a signature, not that anyone should trust it.
	Signed bool `json:"signed"`
	// Variants has the Variant.Label of each template in it. It is empty for
	// anything else, such as a cache of Dockerfile steps.
	Variants []string `json:"variants"`
	// Damage says why its tag cannot be read. It has no digest then.
	Damage string `json:"damage,omitempty"`
}

// List returns a store's tags and builds, newest first.
func List(ctx context.Context, store Store) ([]Entry, error) {
	r := store.repository().origin()
	signed := digestSet{}
	all, err := r.catalog(ctx, func(t tagged) bool {
		if t.isAttachment() && (t.tag == signatureTag(t.subject) || t.tag == referrersTag(t.subject)) {
			signed.add(t.subject)
		}
		return !t.isAttachment()
	})
	if err != nil {
		return nil, err
	}
	entries, positions := []Entry{}, map[digest.Digest]int{}
	for _, t := range all {
		i, seen := len(entries), false
		if t.graph != nil {
			if _, seen = positions[t.digest()]; !seen {
				positions[t.digest()] = i
			}
			i = positions[t.digest()]
		}
		if !seen {
			entries = append(entries, r.newEntry(t))
		}
		e := &entries[i]
		if e.Signed = signed[e.Digest]; t.isBuild() {
			e.BuildTag, e.Pushed = t.tag, t.pushed
		} else {
			e.Tags = append(e.Tags, t.tag)
		}
	}
	r.markReferred(ctx, entries)
	slices.SortStableFunc(entries, func(a, b Entry) int { return b.Pushed.Compare(a.Pushed) })
	return entries, nil
}

func (r *repository) newEntry(t tagged) Entry {
	e := Entry{Ref: r.ref.WithTag(t.tag), Tags: []string{}, Variants: []string{}}
	if t.damage != nil {
		e.Damage = t.damage.Error()
		return e
	}
	e.Ref, e.Digest, e.Size = r.ref.WithDigest(t.digest()), t.digest(), t.graph.size()
	for _, m := range t.graph.manifests {
		if v, err := newVariant(m.Data); err == nil {
			e.Variants = append(e.Variants, v.Label())
		}
	}
	return e
}

// markReferred finds the signatures that have no tag, in a registry with the referrers API.
func (r *repository) markReferred(ctx context.Context, entries []Entry) {
	if r.oci() == nil {
		return
	}
	// The first error ends it, and is most often that there is no such API.
	_ = each(ctx, parallelLookups, entries, func(ctx context.Context, i int, e Entry) error {
		if e.Signed || len(e.Variants) == 0 {
			return nil
		}
		referrers, err := r.referrers(ctx, e.Digest)
		entries[i].Signed = slices.ContainsFunc(referrers, maySign)
		return err
	})
}
