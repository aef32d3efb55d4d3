package bench

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// BenchmarkBesideTheReleasesTemplate holds the terminal template against one that
// the last release builds. This release's sbxpull starts both, so only the guests
// differ. The margin of a tenth is noise.
func BenchmarkBesideTheReleasesTemplate(b *testing.B) {
	dir := filepath.Join(run(b, exec.Command("../scripts/released")), "bin")
	const ours, theirs, peer = "beside-ours:latest", "beside-theirs:latest", "the last release's template"
	image := baseImage(b, "terminal")
	build(b, ours, "../templates/terminal", "--from", image, "--no-base")
	other := exec.Command(filepath.Join(dir, "sbxbuild"), "build", "../templates/terminal", "-t", theirs, "--from", image, "--no-base")
	other.Env = tool(benchHome, "sbxbuild").Env
	run(b, other)

	times := medians(restoreRounds,
		starting(b, []string{ours}), starting(b, []string{theirs}), starting(b, []string{ours}, "true"), starting(b, []string{theirs}, "true"))
	compareTimes(b, "Restore, terminal template", times[0], peer, times[1], 1.1)
	compareTimes(b, "The same, to the end of a first command", times[2], peer, times[3], 1.1)

	oci := testserver.Registry(b)
	proxy := testserver.Proxy(b, oci.URL)
	downloads := func(local string, flags ...string) int64 {
		run(b, tool(benchHome, "sbxbuild", "copy", local, oci.Ref(local)))
		home := b.TempDir()
		proxy.Traffic()
		id := run(b, tool(home, "sbxpull", append([]string{"start", proxy.Host + "/" + local}, flags...)...))
		run(b, tool(home, "sbxpull", "exec", id, "--", "true"))
		discard(b, home, id)
		return proxy.Traffic().BytesDown
	}
	hot := func(local string) int64 { // the rest of the hot set may still be on its way
		return max(downloads(local, "--lazy", "--no-fill"), openBuilt(b, local).stats.HotBytes)
	}
	compareSizes(b, "Bytes for its lazy start", hot(ours), peer, hot(theirs), 1.02)
	whole := downloads(theirs)
	compareSizes(b, "Bytes for its whole pull", downloads(ours), peer, whole, noTarget)

	bare := b.TempDir()
	shell(b, `cp -r ../templates/terminal/. "$1"; echo 'modules: false' >>"$1/template.yaml"`, bare)
	compareSizes(b, "The same with `modules: false`", downloads(build(b, "beside-bare:latest", bare, "--from", image, "--no-base")), peer, whole, 1.02)
}
