package registry

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/dirstore"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Whatever a store gives for a manifest, no digest from it can leave the store.
func FuzzManifest(f *testing.F) {
	template, _ := backend.NewManifest(snapshottest.New(f, snapshottest.Options{Pages: 8}).Manifest)
	index, _ := newIndex([]backend.Manifest{template})
	f.Add(template.Data)
	f.Add(index.Data)
	f.Add([]byte(`{"layers":[{"digest":"sha256:../../../etc/passwd"}]}`))
	f.Add(fmt.Appendf(nil, `{"manifests":[{"digest":%q}]}`, template.Digest))
	r := &repository{ref: Ref{scheme: schemeFile, path: "/empty"}, opts: Options{}.withDefaults(), log: logging.Discard, backend: dirstore.New(f.TempDir())}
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

func TestATagCannotLeadToEndlessJSON(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	refused := func(what string, err error) {
		t.Helper()
		if !errors.Is(err, snapshotfmt.ErrLimit) {
			t.Errorf("%s: %v", what, err)
		}
	}
	dense := []byte(`{"layers":[` + strings.Repeat("{},", 1<<20) + `{}]}`)
	_, err := backend.NewManifest(dense)
	refused("a store's manifest", err)
	_, err = snapshotfmt.ParseManifest(dense)
	refused("a template's", err)

	ref, err := ParseRef("file://" + t.TempDir() + "/web")
	check(err)
	store, err := Open(t.Context(), ref, Options{})
	check(err)
	r := store.repository()
	var members []backend.Manifest
	var index ocispec.Index
	for i := range 11 {
		m, err := backend.NewManifest(fmt.Appendf(nil, `{"n":%d}%s`, i, strings.Repeat(" ", 3<<20)))
		check(err)
		check(store.PutBlob(t.Context(), m.Descriptor(), func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(m.Data)), nil }))
		members, index.Manifests = append(members, m), append(index.Manifests, m.Descriptor())
	}
	_, err = newIndex(members)
	refused("writing the index", err)
	root, err := encodeManifest(index)
	check(err)
	_, err = r.variants(t.Context(), root)
	refused("a host's reading", err)
	_, err = r.graphOf(t.Context(), root)
	refused("a copy's", err)
}

func FuzzTagNames(f *testing.F) {
	d := digest.FromString("x")
	f.Add(buildTag(time.Unix(1e9, 0), d))
	f.Add(signatureTag(d))
	f.Fuzz(func(t *testing.T, tag string) {
		if subject, ok := subjectOf(tag); ok && (subject.Validate() != nil || !strings.HasPrefix(tag, referrersTag(subject))) {
			t.Errorf("it is attached to %q", subject)
		}
		if pushed, _, ok := parseBuildTag(tag); ok {
			if again, _, ok := parseBuildTag(buildTag(pushed, d)); !ok || !again.Equal(pushed) {
				t.Errorf("%v came back as %v", pushed, again)
			}
		}
	})
}
