package bench

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// BenchmarkStep holds what one more RUN adds to a build against the same command
// in a sandbox of the same image and size, in which nothing else runs.
func BenchmarkStep(b *testing.B) {
	const rounds, few, more = 3, 2, 10
	from, dir, home := "FROM "+baseImage(b, "chromium")+"\n", b.TempDir(), b.TempDir()
	write := func(name, text string) { fatal.If(b, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)) }
	write("template.yaml", "name: steps\ndockerfile: Dockerfile\n")
	write("Dockerfile", from)
	ref := build(b, "steps:latest", dir)

	command := func() string { return fmt.Sprintf("echo %s > /step", rand.Text()) }
	newSteps := func(n int) (lines string) {
		for range n {
			lines += "RUN " + command() + "\n"
		}
		return lines
	}
	// A last step that fails spares the stages after the Dockerfile's.
	building := func(steps string) (whole time.Duration, done []builder.Step) {
		write("Dockerfile", from+steps+"RUN false\n")
		var out []byte
		whole = timed(func() { out, _ = tool(home, "sbxbuild", "build", dir, "--json").Output() })
		var result builder.Result
		if fatal.If(b, json.Unmarshal(out, &result)); len(result.Steps) != strings.Count(steps, "\n") {
			b.Fatalf("%d steps were done: %+v", len(result.Steps), result.Failure)
		}
		return whole, result.Steps
	}
	buildingNew := func(n int) func() time.Duration {
		return func() time.Duration {
			whole, _ := building(newSteps(n))
			return whole
		}
	}
	cached := newSteps(few)
	building(cached)
	appending := func() (sum time.Duration) {
		cached += newSteps(1)
		_, done := building(cached)
		for _, step := range done {
			sum += step.Duration
		}
		return sum
	}
	running := func() time.Duration {
		return medians(5, func() time.Duration {
			return timed(func() { run(b, tool(benchHome, "sbxpull", "run", ref, "--", "/bin/sh", "-c", command())) })
		})[0]
	}
	times := medians(rounds, buildingNew(few), buildingNew(few+more), running, appending)
	compareTimes(b, "One more trivial `RUN` on a 1 GB image", (times[1]-times[0])/more, "`sbxpull run` of the same command", times[2], 3)
	compareTimes(b, "All steps of a cached Dockerfile, after one is appended", times[3], "the same", times[2], noTarget)
}
