package registry_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func tagComparesAndSwaps(t *testing.T, p *place) {
	store, builds := p.Open(t, "test"), nights(t, 2)
	old := builds[0].mustPush(t, store, "nightly")
	builds[1].mustPush(t, store, "nightly")
	tag := func(from string, opts registry.TagOptions) error {
		_, err := registry.Tag(t.Context(), store, from, "stable", opts)
		return err
	}
	wantError(t, tag("nightly", registry.TagOptions{IfCurrent: old.Digest}), registry.ErrConflict, "does not exist")
	fatal.If(t, tag(old.BuildTag, registry.TagOptions{IfAbsent: true}))
	wantError(t, tag("nightly", registry.TagOptions{IfAbsent: true}), registry.ErrConflict, string(old.Digest))
	wantError(t, tag("nightly", registry.TagOptions{IfCurrent: digest.FromString("other")}), registry.ErrConflict, string(old.Digest))
	wantError(t, tag("absent", registry.TagOptions{}), registry.ErrNotFound)
	wantTag(t, store, "stable", old.Digest)
	if p.Proxy != nil { // a swap whose acknowledgement is lost has still happened
		p.Proxy.SetFaults(testserver.Sequence(func(r *http.Request) bool {
			return isWrite(r) && strings.HasSuffix(r.URL.Path, "/stable")
		}, testserver.LostReply))
	}
	fatal.If(t, tag("nightly", registry.TagOptions{IfCurrent: old.Digest}))
	wantTag(t, store, "stable", builds[1].Digest)
}

func oneOfManySwapsWins(t *testing.T, p *place) {
	if p.Kind == storetest.OCI || p.NoSwap {
		t.Skip("the store has no conditional write")
	}
	builds := nights(t, 5)
	for _, b := range builds {
		b.mustPush(t, p.Direct(t, "test"), "")
	}
	var rivals, writing sync.WaitGroup
	if p.Proxy != nil { // hold each write until all have read the tag
		writing.Add(len(builds))
		p.Proxy.SetFaults(func(r *http.Request) testserver.Fault {
			if isWrite(r) && strings.HasSuffix(r.URL.Path, "/stable") {
				writing.Done()
				writing.Wait()
			}
			return testserver.None
		})
	}
	var current digest.Digest
	for round := range 2 { // to create the tag, and to move it
		var winners atomic.Int32
		var winner digest.Digest
		for _, b := range builds {
			if b.Digest == current {
				continue
			}
			store := p.Open(t, "test")
			rivals.Go(func() {
				_, err := registry.Tag(t.Context(), store, string(b.Digest), "stable", registry.TagOptions{IfAbsent: round == 0, IfCurrent: current})
				if err == nil && winners.Add(1) == 1 {
					winner = b.Digest
				} else if !errors.Is(err, registry.ErrConflict) {
					t.Errorf("a rival that did not win got %v", err)
				}
			})
		}
		rivals.Wait()
		wantTag(t, p.Direct(t, "test"), "stable", winner)
		current = winner
		writing.Add(len(builds) - 1)
	}
}

func removeDeletesTagsAndBuilds(t *testing.T, p *place) {
	store, builds := p.Open(t, "test"), nights(t, 2)
	key, keys := newKey(t)
	old := builds[0].mustPush(t, store, "a")
	current := must(builds[1].push(t, store, "b", registry.PublishOptions{Signer: key}))(t)
	must(registry.Tag(t.Context(), store, "b", "c", registry.TagOptions{}))(t)
	entries := must(registry.List(t.Context(), store))(t)
	wantEqual(t, "listing",
		[]any{len(entries), entries[0].Tags, entries[0].BuildTag, entries[0].Signed, entries[0].Size, entries[1].Tags, entries[1].Signed},
		[]any{2, []string{"b", "c"}, current.BuildTag, true, current.Size, []string{"a"}, false})

	_, err := registry.Remove(t.Context(), store, old.BuildTag)
	wantError(t, err, registry.ErrConflict, "tag a needs")
	for _, name := range []string{"a", "c", string(old.Digest)} {
		must(registry.Remove(t.Context(), store, name))(t)
		_, err := registry.Remove(t.Context(), store, name)
		wantError(t, err, registry.ErrNotFound)
	}
	wantEqual(t, "tags", storetest.RequireWhole(t, store), map[string]digest.Digest{"b": current.Digest, current.BuildTag: current.Digest})
	fatal.If(t, verifyTag(t, store, "b", keys))
}

// loseBlob deletes a blob behind the store's back.
func loseBlob(t *testing.T, p *place, name string, d digest.Digest) {
	t.Helper()
	_, repo, _ := strings.Cut(p.Ref(name), "/")
	var req *http.Request
	switch p.Kind {
	case storetest.Dir:
		fatal.If(t, os.Remove(filepath.Join(repo, "blobs", "sha256", d.Encoded())))
		return
	case storetest.S3:
		wantEqual(t, "status", testserver.S3Request(t, http.MethodDelete, p.URL+repo+"/blobs/sha256/"+d.Encoded(), ""), http.StatusNoContent)
		return
	case storetest.OCI:
		req = must(http.NewRequest(http.MethodDelete, p.URL+"/v2/"+repo+"/blobs/"+string(d), nil))(t)
	}
	resp, err := http.DefaultClient.Do(req)
	fatal.If(t, err)
	resp.Body.Close()
	wantEqual(t, "class of the deletion's status", resp.StatusCode/100, 2)
}
