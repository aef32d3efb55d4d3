package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func sbxpull(b *testing.B, args ...string) string {
	b.Helper()
	return run(b, tool(benchHome, "sbxpull", args...))
}

// working starts a sandbox that has run script, until the benchmark ends.
func working(b *testing.B, ref, script string, flags ...string) string {
	id := sbxpull(b, append([]string{"start", ref}, flags...)...)
	b.Cleanup(func() { stopAndSettle(b, id) })
	sbxpull(b, "exec", "-u", "root", id, "--", "sh", "-ec", script)
	return id
}

func save(b *testing.B, args ...string) (saved host.Snapshot) {
	fatal.If(b, json.Unmarshal([]byte(sbxpull(b, append(args, "--json")...)), &saved))
	return saved
}

// compareWithZstd pauses a sandbox to a store. Peers store what the pause keeps on the host.
func compareWithZstd(b *testing.B, what, id, ref string, target float64) host.Snapshot {
	saved := save(b, "pause", id, "--push", ref)
	compareSizes(b, what, saved.Stored, "`zstd -3` of its changed pages and blocks", zstdOfChanges(b, filepath.Join(benchHome, "data", "paused", id)), target)
	return saved
}

// zstdOfChanges takes the directory of a paused sandbox.
func zstdOfChanges(b *testing.B, dir string) int64 {
	c, err := capture.Read(dir)
	fatal.If(b, err)
	changed, err := os.Create(filepath.Join(b.TempDir(), "changed"))
	fatal.If(b, err)
	defer changed.Close()
	open := func(path string) *os.File {
		f, err := os.Open(path)
		fatal.If(b, err)
		b.Cleanup(func() { f.Close() })
		return f
	}
	pages, disk, before := open(c.Bundle().Memory), open(c.Bundle().Scratch), open(filepath.Join(c.Dir, "template", snapshotfmt.FileScratch))
	for _, r := range c.Changed {
		_, err := io.Copy(changed, io.NewSectionReader(pages, r.Offset, r.Length))
		fatal.If(b, err)
	}
	var now, then [snapshotfmt.PageSize]byte
	for r, err := range sparse.Data(disk) {
		for at := r.Offset; at < r.End() && err == nil; at += snapshotfmt.PageSize {
			_, err = disk.ReadAt(now[:], at)
			if _, unread := before.ReadAt(then[:], at); err == nil && unread == nil && now != then {
				_, err = changed.Write(now[:])
			}
		}
		fatal.If(b, err)
	}
	peer, err := strconv.ParseInt(shell(b, `zstd -3 -c "$1" | wc -c`, changed.Name()), 10, 64)
	fatal.If(b, err)
	return peer
}

const readAndWrite = "tar -c /usr 2>/dev/null | head -c 200M | tail -c 1 >/dev/null; head -c 20M /dev/urandom >/written; sync"

func BenchmarkSnapshotBytes(b *testing.B) {
	ref, store := shipped(b, "terminal"), "file://"+b.TempDir()+"/terminal"
	id := working(b, ref, readAndWrite)
	pushed := compareWithZstd(b, "Stored, after reading 200 MiB of the image and writing 20 MiB", id, store+":paused", 0.25)

	other := b.TempDir()
	run(b, tool(benchHome, "sbxbuild", "push", ref, store+":latest"))
	run(b, tool(other, "sbxpull", "pull", store+":latest"))
	var pulled host.Template
	fatal.If(b, json.Unmarshal([]byte(run(b, tool(other, "sbxpull", "pull", "--json", pushed.Ref))), &pulled))
	compareSizes(b, "Downloaded to resume it, by a host with its template", pulled.Downloaded, "what was pushed", pushed.Stored, 1.1)

	sbxpull(b, "resume", id)
	time.Sleep(5 * time.Second)
	save(b, "snapshot", id, "--push", store+":first")
	time.Sleep(5 * time.Second)
	second := save(b, "snapshot", id, "--push", store+":second")
	bound(b, "Stored by a second snapshot of it, idle", units.FormatSize(second.Stored), "2 MiB", second.Stored < 2<<20)
}

func BenchmarkSnapshotChromium(b *testing.B) {
	id := working(b, shipped(b, "chromium"), `echo '<h1>A local page</h1><input>' >/tmp/page.html; screenshot file:///tmp/page.html /tmp/page.png`)
	compareWithZstd(b, "Stored, after Chromium has loaded a local page", id, "file://"+b.TempDir()+"/chromium:paused", noTarget)
}

// each times a command that prints ids, and then stops those sandboxes.
func each(b *testing.B, copies int, args ...string) func() time.Duration {
	return func() time.Duration {
		out := make([][]byte, copies)
		var running errgroup.Group
		took := timed(func() {
			for i := range out {
				running.Go(func() (err error) { out[i], err = tool(benchHome, "sbxpull", args...).Output(); return err })
			}
			fatal.If(b, running.Wait())
		})
		for id := range bytes.FieldsSeq(bytes.Join(out, nil)) {
			stopAndSettle(b, string(id))
		}
		return took
	}
}

func BenchmarkFork(b *testing.B) {
	const write = "head -c 4M /dev/urandom >/written; sync"
	ref := shipped(b, "terminal")
	id, sleeper := working(b, ref, write), working(b, ref, write)
	sbxpull(b, "pause", sleeper)
	times := medians(restoreRounds, each(b, 1, "start", ref), each(b, 1, "fork", id), func() time.Duration {
		defer sbxpull(b, "pause", sleeper)
		return timed(func() { sbxpull(b, "resume", sleeper) })
	})
	compareTimes(b, "`fork` of a sandbox that wrote 4 MiB", times[1], "`start` of its template", times[0], 2)
	compareTimes(b, "`resume` of it", times[2], "the same", times[0], 1.5)
	times = medians(5, each(b, 10, "start", ref), each(b, 1, "fork", id, "--count", "10"))
	compareTimes(b, "`fork --count 10`", times[1], "ten `start`s at once", times[0], 1.3)
}

func BenchmarkIdleForks(b *testing.B) {
	ref := shipped(b, "terminal")
	id := working(b, ref, "head -c 1M /dev/urandom >/dev/shm/seed; for i in $(seq 200); do cat /dev/shm/seed; done >/dirty")
	var forks []host.SandboxInfo
	fatal.If(b, json.Unmarshal([]byte(sbxpull(b, "fork", id, "--count", "10", "--json")), &forks))
	private := 10 * nonZeroBytes(b, filepath.Join(exported(b, save(b, "snapshot", id, "-t", "dirty:latest").Ref), "memory"))
	time.Sleep(10 * time.Second)
	var total int64
	// The server of their memory counts too.
	for pid := range strings.FieldsSeq(shell(b, `grep -las '^sbx-overlay' /proc/[0-9]*/cmdline | cut -d/ -f3 || true`)) {
		n, _ := strconv.Atoi(pid)
		total += pss(b, n)
	}
	for _, fork := range forks {
		total += pss(b, fork.PID) + pss(b, fork.VMMPID)
	}
	for _, fork := range forks {
		stopAndSettle(b, fork.ID)
	}
	compareSizes(b, "Memory (PSS) of ten idle forks of a sandbox that dirtied 200 MiB", total, "private copies of non-zero pages", private, 1.0/3)
}

func BenchmarkGuestStopped(b *testing.B) {
	stopped := func(memory string) func() time.Duration {
		dir := b.TempDir()
		fatal.If(b, os.WriteFile(filepath.Join(dir, "template.yaml"), fmt.Appendf(nil, "from: %s\ncpus: 1\nmemory: %s\n", baseImage(b, "terminal"), memory), 0o644))
		id := working(b, build(b, "memory-"+strings.ToLower(memory)+":latest", dir), "head -c 20M /dev/urandom >/written; sync")
		return func() time.Duration { return save(b, "snapshot", id, "-t", "stopped:latest").Stopped }
	}
	times := medians(7, stopped("10GiB"), stopped("1GiB"))
	compareTimes(b, "Time for which a 10 GiB guest is stopped", times[0], "a 1 GiB guest", times[1], 2)
}

// The margin of a twentieth is noise.
func BenchmarkRestoreBesideTheRelease(b *testing.B) {
	bin, home := filepath.Join(run(b, exec.Command("../scripts/released")), "bin"), filepath.Join(benchHome, "released")
	old := func(name string, args ...string) string {
		cmd := tool(home, name, args...)
		cmd.Path = filepath.Join(bin, name)
		return run(b, cmd)
	}
	old("sbxbuild", "build", "../templates/terminal", "--from", baseImage(b, "terminal"), "-t", "terminal:latest")
	times := medians(3*restoreRounds, starting(b, []string{shipped(b, "terminal")}), func() time.Duration {
		var id string
		took := timed(func() { id = old("sbxpull", "start", "terminal:latest") })
		old("sbxpull", "stop", id)
		awaitSupervisor(b, id)
		return took
	})
	compareTimes(b, "Restore, terminal template, beside the last release", times[0], "its programs and its template", times[1], 1.05)
}
