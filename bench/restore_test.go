package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/restorebench"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

const restoreRounds = 21

// starting times `sbxpull start` as a whole process, on a host at rest. With
// then, it goes on to time that command in the sandbox.
func starting(b *testing.B, args []string, then ...string) func() time.Duration {
	return func() time.Duration {
		var id string
		took := timed(func() {
			id = run(b, tool(benchHome, "sbxpull", append([]string{"start"}, args...)...))
			if then != nil {
				run(b, tool(benchHome, "sbxpull", append([]string{"exec", id, "--"}, then...)...))
			}
		})
		stopAndSettle(b, id)
		return took
	}
}

// stopAndSettle waits for the supervisor too, which replaces a spare disk before it ends.
func stopAndSettle(b *testing.B, id string) {
	run(b, tool(benchHome, "sbxpull", "stop", id))
	awaitSupervisor(b, id)
}

func awaitSupervisor(b *testing.B, id string) {
	for shell(b, `grep -las "^sbx-supervisor.$1" /proc/[0-9]*/cmdline || true`, id) != "" {
		time.Sleep(20 * time.Millisecond)
	}
}

func BenchmarkRestore(b *testing.B) {
	terminal := shipped(b, "terminal")
	times := medians(restoreRounds, starting(b, []string{terminal}), floor(b))
	compareTimes(b, "Restore, terminal template", times[0], "the smallest guest", times[1], 1.3)
	bound(b, "Restore, terminal template, against the goal", formatTime(times[0]), "150 ms", times[0] <= 150*time.Millisecond)
}

func BenchmarkToolsStart(b *testing.B) {
	dir := b.TempDir()
	shell(b, `cd "$1"; echo 'package main; func main() {}' >empty.go; go build empty.go`, dir)
	version := func(path string) func() time.Duration {
		return func() time.Duration { return timed(func() { run(b, exec.Command(path, "--version")) }) }
	}
	times := medians(201, version(binDir+"/sbxpull"), version(binDir+"/sbxbuild"), version(dir+"/empty"))
	for i, name := range []string{"sbxpull", "sbxbuild"} {
		bound(b, "`"+name+" --version`", formatTime(times[i]), "10 ms", times[i] <= 10*time.Millisecond)
	}
	figure(b, "An empty Go program", formatTime(times[2]))
}

// BenchmarkRestoreAtScale holds all but one thing equal. The margin of a tenth is noise.
func BenchmarkRestoreAtScale(b *testing.B) {
	variant := func(name, image, extra string) []string {
		dir := b.TempDir()
		fatal.If(b, os.WriteFile(filepath.Join(dir, "template.yaml"), fmt.Appendf(nil, "from: %s\ncpus: 1\nmemory: 1GiB\n%s", image, extra), 0o644))
		return []string{build(b, name+":latest", dir)}
	}
	image := baseImage(b, "terminal")
	times := medians(restoreRounds,
		starting(b, variant("plain", image, "")),
		starting(b, variant("tenfold", tenfold(b, image), "")),
		starting(b, variant("written", image, "warmup: yes warm | head -c 500M >/written\n")))
	compareTimes(b, "Restore, image ten times the size", times[1], "the image as it is", times[0], 1.1)
	compareTimes(b, "Restore, warm-up wrote 500 MiB", times[2], "no warm-up", times[0], 1.1)
}

// tenfold returns image with nine more copies of its files.
func tenfold(b *testing.B, image string) string {
	layout := filepath.Join(benchHome, "tenfold")
	shell(b, `[ -d "$2" ] && exit
		source=${1#oci:}; work=$2.partial; rm -rf "$work"; cp -r "${source%:*}" "$work"
		layer=$(ls -S "$work"/blobs/sha256/* | head -1)
		for i in 1 2 3 4 5 6 7 8 9; do
			mkdir -p "$3/$i/copy$i"
			tar -xf "$layer" -C "$3/$i/copy$i" --exclude ./dev
			tar -cf "$3/layer.tar" -C "$3/$i" .
			umoci raw add-layer --image "$work:latest" "$3/layer.tar"
		done
		mv "$work" "$2"`, image, layout, b.TempDir())
	return "oci:" + layout + ":latest"
}

func BenchmarkRestoreWithControls(b *testing.B) {
	b.Setenv("BENCH_TOKEN", "made-up")
	plain := []string{shipped(b, "terminal")}
	all := []string{plain[0], "--project", "..", "--state", "bench", "--allow", "host.sbx.internal:1", "--secret", "id=token,env=BENCH_TOKEN"}
	starting(b, all)() // makes the project's drive and the volume
	times := medians(restoreRounds, starting(b, all), starting(b, plain), starting(b, all, "true"), starting(b, plain, "true"))
	compareTimes(b, "Restore with project, state, allowlist and secret", times[0], "with none", times[1], 1.5)
	compareTimes(b, "The same, to the end of a first command", times[2], "with none", times[3], 1.5)
}

// The shares are small differences of noisy times, so they get more rounds.
func BenchmarkRestoreChromium(b *testing.B) {
	ref := shipped(b, "chromium")
	h, err := host.Open(host.Options{Home: benchHome})
	fatal.If(b, err)
	inProcess := func() time.Duration {
		var sandbox *host.Sandbox
		took := timed(func() { sandbox, err = h.Start(b.Context(), ref, host.StartOptions{}) })
		fatal.If(b, err)
		stopAndSettle(b, sandbox.ID())
		return took
	}
	times := medians(5*restoreRounds, starting(b, []string{ref}), inProcess, bareRestore(b, ref))
	compareTimes(b, "Restore, Chromium", times[0], "the VMM and agent alone", times[2], noTarget)
	for i, how := range []string{"as `sbxpull start`", "through the Go API"} {
		own := times[i] - times[2]
		bound(b, "Our own share, "+how, formatTime(own), "8 ms", own <= 8*time.Millisecond)
	}
}

// The same browser with 2 GiB, whose check is its debugging port's first reply.
func BenchmarkRestoreChromiumByPhase(b *testing.B) {
	dir := b.TempDir()
	shell(b, `cp -r ../templates/chromium/. "$1"
		sed -i -e 's/^memory:.*/memory: 2GiB/' -e 's|^check:.*|check: [curl, -fsS, "http://127.0.0.1:9222/json/version"]|' "$1/template.yaml"`, dir)
	ref := build(b, "chromium-2g:latest", dir, "--from", baseImage(b, "chromium"))
	phases := func(what string, flags ...string) {
		var result restorebench.Result
		out := run(b, tool(benchHome, "sbxpull", append([]string{"bench", "--json", "--check", ref}, flags...)...))
		fatal.If(b, json.Unmarshal([]byte(out), &result))
		cell := map[string]string{}
		for _, t := range result.Timings {
			cell[t.Name] = formatTime(t.P50) + " / " + formatTime(t.P99)
		}
		figure(b, "Chromium in 2 GiB, "+what+", p50 / p99", fmt.Sprintf("load %s; agent %s; ready %s; first CDP reply %s",
			cell["load"], cell["agent"], cell[restorebench.Ready], cell[restorebench.Checked]))
	}
	phases("page cache warm", "--runs=10")
	phases("10 at once", "--runs=2", "--parallel=10")
	phases("page cache evicted", "--runs=10", "--evict")

	var pulled struct{ Digest digest.Digest }
	fatal.If(b, json.Unmarshal([]byte(run(b, tool(benchHome, "sbxpull", "pull", "--json", ref))), &pulled))
	hot := filepath.Join(benchHome, "cache/templates/v1/entries", pulled.Digest.Encoded(), "hot")
	fatal.If(b, os.Rename(hot, hot+".hidden"))
	defer func() { fatal.If(b, os.Rename(hot+".hidden", hot)) }()
	phases("evicted, with no read-ahead", "--runs=10", "--evict")
}
