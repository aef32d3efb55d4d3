package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// pushWithArchive pushes a template, and stores its tar.zst beside it as a blob.
func pushWithArchive(b *testing.B, local, remote string, t *built) digest.Digest {
	run(b, tool(benchHome, "sbxbuild", "copy", local, remote))
	open := func() (io.ReadCloser, error) { return os.Open(t.tarZst(b)) }
	archive, err := open()
	fatal.If(b, err)
	defer archive.Close()
	desc := ocispec.Descriptor{Size: sizeOf(b, t.tarZst(b))}
	desc.Digest, err = digest.FromReader(archive)
	fatal.If(b, err)
	fatal.If(b, storeAt(b, remote).PutBlob(b.Context(), desc, open))
	return desc.Digest
}

func curlAndUnpack(b *testing.B, curlArgs ...string) func() time.Duration {
	return inEmptyDir(b, func(dir string) {
		shell(b, `curl -sSf --noproxy '*' "${@:2}" | zstd -d | tar -C "$1" -x`, append([]string{dir}, curlArgs...)...)
	})
}

func BenchmarkPull(b *testing.B) {
	local := shipped(b, "chromium")
	t, s3, oci := openBuilt(b, local), testserver.S3(b), testserver.Registry(b)
	archive := pushWithArchive(b, local, s3.Ref("chromium:latest"), t)
	pushWithArchive(b, local, oci.Ref("chromium:latest"), t)
	shell(b, "sync")
	for _, store := range []struct {
		name, ref string
		curl      []string
	}{
		{"MinIO", s3.Ref("chromium:latest"), []string{
			"--aws-sigv4", "aws:amz:us-east-1:s3", "--user", testserver.AccessKey + ":" + testserver.SecretKey,
			"-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", s3.URL + "/" + testserver.Bucket + "/chromium/blobs/sha256/" + archive.Encoded(),
		}},
		{"a registry", oci.Ref("chromium:latest"), []string{oci.URL + "/v2/chromium/blobs/" + string(archive)}},
	} {
		pull := inEmptyDir(b, func(home string) { run(b, tool(home, "sbxpull", "pull", store.ref)) })
		times := medians(3, pull, curlAndUnpack(b, store.curl...))
		compareTimes(b, "Pull from "+store.name, times[0], "curl, zstd -d and tar", times[1], 1)
	}
	boundHeap(b, "Peak heap, pull", 300*units.MiB, func() {
		h, err := host.Open(host.Options{Home: b.TempDir()})
		fatal.If(b, err)
		_, err = h.Pull(b.Context(), oci.Ref("chromium:latest"))
		fatal.If(b, err)
	})
}

// firstReply starts a sandbox, and times it until Chromium has answered over HTTP.
func firstReply(b *testing.B, home, ref string, flags ...string) (id string, took time.Duration) {
	var info host.SandboxInfo
	took = timed(func() {
		out := run(b, tool(home, "sbxpull", append([]string{"start", "--json", "-p", "127.0.0.1:0:9222", ref}, flags...)...))
		fatal.If(b, json.Unmarshal([]byte(out), &info))
		reply, err := http.Get("http://" + info.Ports[0].Address + "/json/version")
		fatal.If(b, err)
		defer reply.Body.Close()
		var version struct{ Browser string }
		fatal.If(b, json.NewDecoder(reply.Body).Decode(&version))
	})
	return info.ID, took
}

// discard stops a sandbox, and waits until its server has let the cache go.
func discard(b *testing.B, home, id string) {
	run(b, tool(home, "sbxpull", "stop", id))
	for run(b, tool(home, "sbxpull", "cache", "ls", "--json")) != "[]" {
		run(b, tool(home, "sbxpull", "gc", "--all"))
		time.Sleep(100 * time.Millisecond)
	}
}

func BenchmarkColdStart(b *testing.B) {
	b.Run("http", func(b *testing.B) {
		ref := chromiumVariant(b, "chromium-http", "template.yaml", "./check.sh", "curl -sf http://127.0.0.1:9222/json/version")
		coldStart(b, "check is an HTTP request", ref, 0.05, 16)
	})
	b.Run("alone", func(b *testing.B) {
		ref := build(b, "chromium-alone:latest", "testdata/chromium-alone", "--from", baseImage(b, "chromium-alone"), "--no-base")
		coldStart(b, "Chromium alone, with curl as its check", ref, 0.04, 16)
	})
	b.Run("page", func(b *testing.B) { coldStart(b, "check renders a page", shipped(b, "chromium"), 0.15, 0) })
}

func coldStart(b *testing.B, kind, local string, share float64, requests int) {
	t, oci := openBuilt(b, local), testserver.Registry(b)
	archive := pushWithArchive(b, local, oci.Ref("chromium:latest"), t)
	proxy := testserver.Proxy(b, oci.URL, testserver.Shaped())
	ref, home := proxy.Host+"/chromium:latest", b.TempDir()
	shell(b, "sync")

	download := curlAndUnpack(b, proxy.URL+"/v2/chromium/blobs/"+string(archive))
	times := medians(3, func() time.Duration {
		id, took := firstReply(b, home, ref, "--lazy")
		discard(b, home, id)
		return took
	}, func() time.Duration {
		id, took := firstReply(b, benchHome, local)
		run(b, tool(benchHome, "sbxpull", "stop", id))
		return took + download()
	})
	compareTimes(b, "Cold start to first reply; "+kind, times[0], "tar.zst, then restore", times[1], 0.2)

	proxy.Traffic()
	id, _ := firstReply(b, home, ref, "--lazy", "--no-fill")
	defer discard(b, home, id)
	traffic := proxy.Traffic()
	// The rest of the hot set is on its way, and counts.
	compareSizes(b, "Its bytes", max(traffic.BytesDown, t.stats.HotBytes+t.stats.Index), "the template", t.stats.Total, share)
	if requests > 0 {
		bound(b, "Its requests", fmt.Sprint(traffic.Requests), fmt.Sprint(requests), traffic.Requests <= requests)
		return
	}
	figure(b, "Its requests", fmt.Sprint(traffic.Requests))
	render := func(url string) string {
		return formatTime(timed(func() { run(b, tool(home, "sbxpull", "exec", id, "--", "screenshot", url, "/tmp/page.png")) }))
	}
	took, more := render("file:///usr/local/share/sample.html"), proxy.Traffic()
	figure(b, "Then the check's page", fmt.Sprintf("%s, %s in %d requests", took, units.FormatSize(more.BytesDown), more.Requests))

	took, more = render(`data:text/html,<table border><tr><td><input type=date><canvas id=c></canvas></table>`+
		`<svg><circle r="40" cx="50" cy="50"/></svg><script>c.getContext("2d").fillRect(0,0,50,50)</script>`), proxy.Traffic()
	figure(b, "Then a page that the check never loaded", took)
	bound(b, "That page's requests", fmt.Sprint(more.Requests), "32", more.Requests <= 32)
	bound(b, "That page's bytes", units.FormatSize(more.BytesDown), "58 MiB", more.BytesDown <= 58*units.MiB)
}
