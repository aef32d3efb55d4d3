package registry

import (
	"fmt"
	"testing"

	"github.com/sbxkit/sbxkit/internal/snapshottest"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/dirstore"
)

// Whatever a store gives for a manifest, no digest from it can leave the store.
func FuzzManifest(f *testing.F) {
	template, _ := backend.NewManifest(snapshottest.New(f, snapshottest.Options{Pages: 8}).Manifest)
	index, _ := newIndex([]backend.Manifest{template})
	f.Add(template.Data)
	f.Add(index.Data)
	f.Add([]byte(`{"layers":[{"digest":"sha256:../../../etc/passwd"}]}`))
	f.Add(fmt.Appendf(nil, `{"manifests":[{"digest":%q}]}`, template.Digest))
	r := &repository{ref: Ref{scheme: schemeFile, path: "/empty"}, opts: Options{}.withDefaults(), backend: dirstore.New(f.TempDir())}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := backend.NewManifest(data)
		if err != nil {
			return
		}
		if variants, err := r.variants(t.Context(), m); err == nil && len(variants) == 0 {
			t.Fatal("no variants, and no error")
		}
		g, err := r.graphOf(t.Context(), m)
		if err != nil {
			return
		}
		for d := range g.digests {
			if d.Validate() != nil {
				t.Fatalf("it leads to %q", d)
			}
		}
		if both, err := union(m, m); err != nil || both.Digest != m.Digest {
			t.Fatalf("its union with itself is %s: %v", both.Digest, err)
		}
		if merged, err := r.merge(t.Context(), m, template); err == nil {
			if g, err := r.graphOf(t.Context(), merged); err != nil || !g.digests[template.Digest] {
				t.Fatalf("a merge lost the new variant: %v", err)
			}
		}
	})
}
