package registry_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// tool returns a function that runs a program in dir. Anything that it tries to
// reach beyond loopback goes to a proxy, which fails the test.
func tool(t *testing.T, name, dir string) func(args ...string) (string, error) {
	binary, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("%s is not installed: run scripts/install-tools", name)
	}
	fence := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("%s tried to reach %s", name, r.Host)
		w.WriteHeader(http.StatusForbidden)
	}))
	t.Cleanup(fence.Close)
	return func(args ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), binary, args...)
		cmd.Dir = dir
		cmd.Env = []string{"HOME=" + dir, "XDG_RUNTIME_DIR=" + dir, "HTTPS_PROXY=" + fence.URL, "HTTP_PROXY=" + fence.URL, "COSIGN_PASSWORD=secret"}
		out, err := cmd.CombinedOutput()
		t.Logf("%s %s\n%s", name, strings.Join(args, " "), out)
		return string(out), err
	}
}

func TestSkopeoCopiesTemplates(t *testing.T) {
	dir := t.TempDir()
	skopeo, server := tool(t, "skopeo", dir), testserver.Registry(t)
	start := storetest.Open(t, "file://"+dir+"/start", registry.Options{})
	one := variantFor(t, "6/85", 1)
	one.mustPush(t, start, "one")
	one.mustPush(t, start, "both")
	variantFor(t, "6/143", 2).mustPush(t, start, "both")

	for _, tag := range []string{"one", "both"} {
		remote := "docker://" + server.Ref("test:"+tag)
		must(skopeo("--insecure-policy", "copy", "--all", "--dest-tls-verify=false", "oci:start:"+tag, remote))(t)
		must(skopeo("--insecure-policy", "copy", "--all", "--src-tls-verify=false", remote, "oci:end:"+tag))(t)
		for _, reference := range []string{server.Ref("test"), "file://" + dir + "/end"} {
			copied := storetest.Open(t, reference, registry.Options{})
			storetest.RequireWhole(t, copied)
			// skopeo may rewrite an index, but never a template.
			wantEqual(t, "variants in "+reference, variantDigests(t, copied, tag), variantDigests(t, start, tag))
		}
	}
	end := storetest.Open(t, "file://"+dir+"/end", registry.Options{})
	opened := must(snapshotfmt.Open(t.Context(), end, must(end.ReadManifest(t.Context(), "one"))(t)))(t)
	snapshottest.RequireSameFiles(t, must(opened.Unpack(t.Context(), t.TempDir(), snapshotfmt.UnpackOptions{}))(t), one.Bundle)

	// With no tag, skopeo lists a manifest in index.json under no name.
	must(skopeo("--insecure-policy", "copy", "oci:start:one", "oci:untagged"))(t)
	untagged := storetest.Open(t, "file://"+dir+"/untagged", registry.Options{})
	wantEqual(t, "bytes that a prune took from it", must(registry.Prune(t.Context(), untagged, registry.PruneOptions{Grace: -1}))(t).Freed, 0)
}

func TestCosign(t *testing.T) {
	dir := t.TempDir()
	cosign, server := tool(t, "cosign", dir), testserver.Registry(t)
	store := storetest.Open(t, server.Ref("team/test"), registry.Options{})
	write := func(name string, data []byte) {
		fatal.If(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	write("root.json", []byte(`{"mediaType":"application/vnd.dev.sigstore.trustedroot+json;version=0.1"}`))
	ours, ourKeys := newKey(t)
	write("ours.key", must(ours.Encode([]byte("secret")))(t))
	write("ours.pub", must(ours.Public().Encode())(t))
	must(cosign("generate-key-pair"))(t)
	theirKeys := must(sign.LoadKeys(filepath.Join(dir, "cosign.pub")))(t)
	cosignVerify := func(key, tag string) error {
		_, err := cosign("verify", "--key", key, "--insecure-ignore-tlog", "--offline", "--trusted-root", "root.json", server.Ref("team/test:"+tag))
		return err
	}
	cosignSign := func(key, tag string, flags ...string) {
		must(cosign(append([]string{"sign", "--key", key, "--use-signing-config=false", "--tlog-upload=false", server.Ref("team/test:" + tag)}, flags...)...))(t)
	}

	t.Run("verifies ours", func(t *testing.T) {
		must(variantFor(t, "6/85", 1).push(t, store, "ours", registry.PublishOptions{Signer: ours}))(t)
		fatal.If(t, cosignVerify("ours.pub", "ours"))
		wantError(t, cosignVerify("cosign.pub", "ours"), nil)
		// The tag now names an index, and we sign that with cosign's key too.
		must(variantFor(t, "6/143", 2).push(t, store, "ours", registry.PublishOptions{Signer: ours}))(t)
		theirs := must(sign.LoadPrivateKey(filepath.Join(dir, "cosign.key"), func() ([]byte, error) { return []byte("secret"), nil }))(t)
		must(registry.Sign(t.Context(), store, "ours", theirs))(t)
		fatal.If(t, cosignVerify("ours.pub", "ours"))
		fatal.If(t, cosignVerify("cosign.pub", "ours"))
	})
	t.Run("signs an index in the older form, with our key", func(t *testing.T) {
		variantFor(t, "6/85", 3).mustPush(t, store, "older")
		variantFor(t, "6/143", 4).mustPush(t, store, "older")
		cosignSign("ours.key", "older", "--new-bundle-format=false")
		fatal.If(t, verifyTag(t, store, "older", ourKeys))
		wantError(t, verifyTag(t, store, "older", theirKeys), sign.ErrUntrusted)
	})
	t.Run("signs with a bundle", func(t *testing.T) {
		variantFor(t, "6/85", 5).mustPush(t, store, "bundle")
		cosignSign("cosign.key", "bundle")
		fatal.If(t, verifyTag(t, store, "bundle", theirKeys))
		wantError(t, verifyTag(t, store, "bundle", ourKeys), sign.ErrUntrusted)
		for name, trusted := range map[string]bool{"test": true, "browser": false} {
			copied := storetest.Open(t, "file://"+dir+"/"+name, registry.Options{})
			must(registry.Copy(t.Context(), copied, "v", store, "bundle", registry.PublishOptions{}))(t)
			must(registry.Prune(t.Context(), copied, registry.PruneOptions{Grace: -1}))(t)
			wantEqual(t, "trust in a copy named "+name, verifyTag(t, copied, "v", theirKeys) == nil, trusted)
		}
	})
}
