package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// manifestOf reads what a reference names from its store.
func manifestOf(t *testing.T, reference string) *snapshotfmt.Manifest {
	t.Helper()
	ref, err := registry.ParseRef(reference)
	if err != nil {
		t.Fatal(err)
	}
	store, err := registry.Open(t.Context(), ref, registry.Options{})
	if err != nil {
		t.Fatal(err)
	}
	raw, err := store.ReadManifest(t.Context(), ref.TagOrDigest())
	if err != nil {
		t.Fatal(err)
	}
	m, err := snapshotfmt.ParseManifest(raw)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func blobsOf(m *snapshotfmt.Manifest, mediaType string) (digests []digest.Digest) {
	for _, layer := range m.Layers {
		if layer.MediaType == mediaType {
			digests = append(digests, layer.Digest)
		}
	}
	return digests
}

// touches reports whether "METHOD PATH" is a request with that method for one of blobs.
func touches(request, method string, blobs []digest.Digest) bool {
	return strings.HasPrefix(request, method+" ") && slices.ContainsFunc(blobs, func(d digest.Digest) bool { return strings.Contains(request, d.Encoded()) })
}

func TestTwoNightsOnEmptyRunners(t *testing.T) {
	skipInLab(t, "it is about the store, and TestVerify restores from one there")
	s3 := testserver.S3(t)
	proxy, ref, key := testserver.Proxy(t, s3.URL), s3.Ref("demo:nightly"), filepath.Join(t.TempDir(), "ci")
	runner := func() *node {
		n := newNode(t)
		n.env = append(testserver.S3Env(proxy.URL), "GITHUB_STEP_SUMMARY="+n.home+"/summary")
		return n
	}
	night := func(files map[string]string, version string) string {
		files["var/lib/dpkg/status"] = "Package: kit\nStatus: install ok installed\nArchitecture: all\nVersion: " + version + "\n"
		return smallRecipe(t, testimage.Busybox(t, testimage.Options{Files: files}), "check: cat /etc/night", nil)
	}

	first := runner()
	first.ok("sbxbuild", "keygen", key)
	flags := []string{"--push", ref, "--sign-key", key + ".key", "--clones", "2"}
	monday := first.buildResult(night(map[string]string{"etc/night": "monday", "etc/old": ""}, "1"), append(flags, "--verify", "--max-restore", "5m", "--max-size", "1GiB")...)
	if !monday.Signed || !monday.Verified || len(monday.Gates) != 4 {
		t.Errorf("signed: %v, verified: %v, gates: %+v", monday.Signed, monday.Verified, monday.Gates)
	}
	mondayPacks := blobsOf(manifestOf(t, ref), snapshotfmt.MediaTypePack)

	// The second night's build is made once, and then stands while each push of it is tried.
	second, dir := runner(), night(map[string]string{"etc/night": "tuesday", "etc/<b>\x1b[2J": ""}, "2")
	proxy.Traffic()
	tuesday := second.buildResult(dir, "-t", "demo:nightly", "--base", ref, "--sign-key", key+".key", "--report", second.home+"/report.html")
	flags = append(flags, "--base", "demo:nightly")
	if tuesday.Base.Digest != monday.Digest || tuesday.Size.Inherited == 0 {
		t.Errorf("inherited %d bytes from %s", tuesday.Size.Inherited, tuesday.Base)
	}
	assertEqual(t, "the local tag", second.ok("sbxpull", "run", "demo:nightly", "--", "cat", "/etc/night").stdout, "tuesday")
	for _, name := range []string{"report.html", "summary"} {
		page, _ := os.ReadFile(filepath.Join(second.home, name))
		assertContains(t, string(page), "kit:all", "/etc/old", tuesday.Digest.String())
	}
	for _, request := range proxy.Traffic().Log {
		if touches(request, http.MethodGet, mondayPacks) {
			t.Errorf("the build read a pack of its base: %s", request)
		}
	}

	manifest := []digest.Digest{tuesday.Digest}
	for _, c := range []struct {
		name, method string
		blobs        []digest.Digest
		fault        testserver.Fault
		says         string
	}{
		{"the last small object is refused", http.MethodPut, manifest, testserver.Deny, "stage push"},
		{"it is acknowledged and dropped", http.MethodPut, manifest, testserver.DropWrite, "stage push"},
		{"the store serves a damaged pack", http.MethodGet, mondayPacks, testserver.Alter, "stage pull"},
	} {
		proxy.SetFaults(func(r *http.Request) testserver.Fault {
			if touches(r.Method+" "+r.URL.Path, c.method, c.blobs) {
				return c.fault
			}
			return testserver.None
		})
		r := second.fails(c.says, "sbxbuild", buildArgs(dir, append(flags, "--verify")...)...)
		assertEqual(t, c.name+": a failed gate", r.code == cli.ExitGate, c.fault == testserver.Alter)
		assertEqual(t, c.name+": the tag", manifestOf(t, ref).Digest, monday.Digest)
	}
	proxy.SetFaults(nil)
	assertEqual(t, "what was pushed", second.buildResult(dir, flags...).Push.Digest, tuesday.Digest)
	var uploaded int64
	for _, layer := range manifestOf(t, ref).Layers {
		if !slices.Contains(mondayPacks, layer.Digest) {
			uploaded += layer.Size
		}
	}
	if uploaded > monday.Push.Uploaded*3/4 {
		t.Errorf("the second night added %d bytes to the first one's %d", uploaded, monday.Push.Uploaded)
	}

	fleet := runner()
	assertEqual(t, "the pushed tag", fleet.ok("sbxpull", "run", "--key", key+".pub", ref, "--", "cat", "/etc/night").stdout, "tuesday")
	diff := fleet.ok("sbxbuild", "diff", s3.Ref("demo@"+monday.Digest.String()), ref).stdout
	assertContains(t, diff, "~ kit:all  1 => 2", "- /etc/old", "~ /etc/night", `+ "/etc/<b>\x1b[2J"`, "fetches")
}

func TestVerify(t *testing.T) {
	t.Parallel()
	n, dir := newNode(t), filepath.Join(t.TempDir(), "busybox")
	ref := "file://" + dir + ":latest"
	n.ok("sbxbuild", "copy", busybox.ref(t), ref)

	var verified builder.Result
	n.json(&verified, "sbxbuild", "verify", ref)
	if !verified.Verified || len(verified.Clones) != 3 || slices.ContainsFunc(verified.Clones, func(c builder.Clone) bool { return c.Check == 0 }) {
		t.Errorf("verified: %v, by the clones %+v", verified.Verified, verified.Clones)
	}
	n.assertNoBuilds()

	gate := func(want string, flags ...string) {
		t.Helper()
		assertEqual(t, want, n.fails(want, "sbxbuild", append([]string{"verify", ref}, flags...)...).code, cli.ExitGate)
	}
	gate("max-restore: the median restore took", "--max-restore", "1ms", "--clones", "2")
	gate("max-size: the template has", "--max-size", "1MiB")
	n.ok("sbxbuild", "keygen", dir+"-ci")
	gate("not signed", "--key", dir+"-ci.pub")

	// The host's cache has the template whole, and must not be what is verified.
	n.ok("sbxpull", "pull", ref)
	for _, mediaType := range []string{snapshotfmt.MediaTypePack, snapshotfmt.MediaTypeHashes} {
		path := filepath.Join(dir, "blobs", "sha256", blobsOf(manifestOf(t, ref), mediaType)[0].Encoded())
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		data[len(data)/2] ^= 1
		removeAll(t, path) // it may be a hard link into the shared store
		if err := os.WriteFile(path, data, 0o644); err != nil {
			t.Fatal(err)
		}
		gate(map[string]string{snapshotfmt.MediaTypePack: "does not match its digest", snapshotfmt.MediaTypeHashes: "page hashes"}[mediaType])
	}
}
