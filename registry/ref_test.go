package registry_test

import (
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/registry"
)

const someDigest = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

var goodRefs = map[string]string{
	"web":                                    "web:latest",
	" web:V1.2_a-b\r\n":                      "web:V1.2_a-b",
	"web@" + strings.ToUpper(someDigest):     "web@" + someDigest,
	"web:v@" + someDigest:                    "web:v@" + someDigest,
	"file:///srv/My Store/a:b@c/web:v":       "file:///srv/My Store/a:b@c/web:v",
	"FILE:///srv//x/../web":                  "file:///srv/web:latest",
	"s3://bucket/web:v":                      "s3://bucket/web:v",
	"S3://bucket/Team A/ü/web@" + someDigest: "s3://bucket/Team A/ü/web@" + someDigest,
	"Registry.Example:5000/a__b/c--d/web":    "registry.example:5000/a__b/c--d/web:latest",
	"localhost/web:v":                        "localhost/web:v",
	"[::1]:5000/web:v":                       "[::1]:5000/web:v",
	"docker://registry.example/web:v":        "registry.example/web:v",
	"http://cache.example/web:v":             "http://cache.example/web:v",
}

var badRefs = map[string]string{
	"":                                "name is missing",
	"Web:v":                           "lower case",
	"web:":                            "tag",
	"web:-v":                          "not start with",
	"web:" + strings.Repeat("v", 129): "1 to 128",
	"web@sha256:abc":                  "64 hex digits",
	"a..b:v":                          "joined by",
	"..":                              "joined by",
	"team/web:v":                      "names no registry",
	"/srv/web:v":                      "file:///",
	"./web:v":                         "file:///",
	"file://srv/web:v":                "three slashes",
	"file:///srv/web/":                "name is missing",
	"s3://bucket":                     "s3://BUCKET",
	"s3://Bucket/web":                 "lower case",
	"s3://bucket/../web":              `".."`,
	"gs://bucket/web":                 "unknown scheme",
	"host.example:99999/web":          "HOST:PORT",
	"user@host.example/web":           "HOST:PORT",
	"host.example/../web":             "joined by",
	"host.example/a?b/web":            "joined by",
	"file:///a\nb/web":                "control character",
	strings.Repeat("a", 5000):         "at most 4096",
}

func TestParseRef(t *testing.T) {
	for text, want := range goodRefs {
		ref := must(registry.ParseRef(text))(t)
		wantEqual(t, text, []any{ref.String(), ref.Name(), ref.IsLocal()}, []any{want, "web", strings.HasPrefix(want, "web")})
		var decoded registry.Ref
		fatal.If(t, json.Unmarshal(must(json.Marshal(ref))(t), &decoded))
		wantEqual(t, text+" through JSON", decoded, ref)
	}
	for text, phrase := range badRefs {
		_, err := registry.ParseRef(text)
		wantError(t, err, nil, phrase)
	}
	dir := t.TempDir()
	t.Chdir(dir)
	wantEqual(t, "relative directory", must(registry.ParseRef("file://./out/web:v"))(t).String(), "file://"+dir+"/out/web:v")
}

func FuzzParseRef(f *testing.F) {
	for _, refs := range []map[string]string{goodRefs, badRefs} {
		for text := range refs {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		ref, err := registry.ParseRef(text)
		if err != nil || len(ref.String()) > 4096 {
			return
		}
		wantEqual(t, "parsed again", must(registry.ParseRef(ref.String()))(t), ref)
		// These become parts of paths and URLs.
		for _, part := range []string{ref.Name(), ref.TagOrDigest()} {
			if part == "" || path.Clean("/"+part) != "/"+part || strings.ContainsAny(part, "/?#% ") {
				t.Fatalf("%q yields %q", text, part)
			}
		}
	})
}

func TestAnAmbiguousDigestIsRefused(t *testing.T) {
	repo := "file://" + t.TempDir() + "/web"
	store, seen := storetest.Open(t, repo, registry.Options{}), map[string][]byte{}
	for i := 0; ; i++ {
		manifest := fmt.Appendf(nil, `{"schemaVersion":2,"annotations":{"n":"%d"}}`, i)
		d := digest.FromBytes(manifest)
		prefix := d.Encoded()[:4]
		if seen[prefix] == nil {
			seen[prefix] = manifest
			continue
		}
		fatal.If(t, store.PutManifest(t.Context(), "a", seen[prefix]))
		fatal.If(t, store.PutManifest(t.Context(), "b", manifest))
		_, err := registry.ResolveRef(t.Context(), repo+"@"+prefix, registry.Options{})
		wantError(t, err, registry.ErrBadRef, "ambiguous", string(d))
		wantEqual(t, "digest", must(registry.ResolveRef(t.Context(), repo+"@"+d.Encoded()[:12], registry.Options{}))(t).Digest, d)
		return
	}
}
