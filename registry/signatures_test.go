package registry_test

import (
	"encoding/json"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

func signaturesBindTheName(t *testing.T, p *place) {
	store, b := p.Open(t, "test"), newBuild(t, snapshottest.Options{})
	first, firstKeys := newKey(t)
	second, secondKeys := newKey(t)
	b.mustPush(t, store, "v")
	wantError(t, verifyTag(t, store, "v", firstKeys), sign.ErrUntrusted, "not signed")
	wantEqual(t, "signed digest", must(registry.Sign(t.Context(), store, "v", first))(t), b.Digest)
	wantError(t, verifyTag(t, store, "v", secondKeys), sign.ErrUntrusted, "none of the trusted keys")
	for range 2 {
		must(registry.Sign(t.Context(), store, "v", second))(t)
	}

	evidence := must(registry.Verify(t.Context(), store, must(registry.Variants(t.Context(), store, "v"))(t)[0], secondKeys))(t)
	wantEqual(t, "signatures", len(evidence.Signatures), 2)
	var kept sign.Evidence
	fatal.If(t, json.Unmarshal(must(json.Marshal(evidence))(t), &kept))
	fatal.If(t, firstKeys.Verify(&kept, "test", b.Digest))

	renamed := p.Open(t, "browser")
	must(registry.Copy(t.Context(), renamed, "v", store, "v", registry.PublishOptions{}))(t)
	wantError(t, verifyTag(t, renamed, "v", firstKeys), sign.ErrUntrusted, `signed as "test", not as "browser"`)
	must(registry.Sign(t.Context(), renamed, "v", first))(t)
	fatal.If(t, verifyTag(t, renamed, "v", firstKeys))
}

func copyKeepsDigestAndSignature(t *testing.T, p *place) {
	key, keys := newKey(t)
	store := p.Open(t, "test")
	start := storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})
	end := storetest.Open(t, "test", registry.Options{LocalDir: t.TempDir()})
	must(variantFor(t, "6/85", 1).push(t, start, "v", registry.PublishOptions{Signer: key}))(t)
	index := must(variantFor(t, "6/143", 2).push(t, start, "v", registry.PublishOptions{Signer: key}))(t).TagDigest

	for _, hop := range [][2]registry.Store{{start, store}, {store, end}} {
		must(registry.Copy(t.Context(), hop[1], "v", hop[0], "v", registry.PublishOptions{Replace: true}))(t)
		wantTag(t, hop[1], "v", index)
		for _, v := range must(registry.Variants(t.Context(), hop[1], "v"))(t) {
			fatal.If(t, verifyTag(t, hop[1], string(v.Digest), keys))
		}
		again := must(registry.Copy(t.Context(), hop[1], "v", hop[0], "v", registry.PublishOptions{}))(t)
		wantEqual(t, "bytes in a repeated copy", again.Uploaded+again.Linked+again.Borrowed, 0)
	}
}

func plantedVariantsAreNotVouchedFor(t *testing.T, p *place) {
	store := p.Open(t, "test")
	key, keys := newKey(t)
	variantFor(t, "6/85", 1).mustPush(t, store, "v")
	must(variantFor(t, "6/143", 2).push(t, store, "v", registry.PublishOptions{Signer: key}))(t)
	variants := must(registry.Variants(t.Context(), store, "v"))(t)
	must(registry.Verify(t.Context(), store, variants[0], keys))(t)
	_, err := registry.Verify(t.Context(), store, variants[1], keys)
	wantError(t, err, sign.ErrUntrusted)
}
