package bench

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/testbin"
)

var (
	// binDir holds the tools, and workDir what lasts for one run.
	binDir, workDir string
	// benchHome is the $SBX_HOME in which templates are built. It is kept, so
	// that a template is built again only if its inputs have changed.
	benchHome string
)

var asJSON = flag.Bool("json", false, "print the table as JSON, and all else on standard error")

func TestMain(m *testing.M) {
	if flag.Parse(); flag.Lookup("test.bench").Value.String() == "" {
		os.Exit(m.Run())
	}
	if err := runBenchmarks(m); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func runBenchmarks(m *testing.M) (err error) {
	defer func() { _ = os.RemoveAll(workDir) }()
	if err := setUp(); err != nil {
		return err
	}
	out := os.Stdout
	if *asJSON {
		os.Stdout = os.Stderr
	}
	if m.Run() != 0 {
		err = errors.New("a benchmark failed")
	}
	if *asJSON {
		err = errors.Join(err, printJSON(out))
	} else {
		printTable(out)
	}
	for _, what := range missed() {
		err = errors.Join(err, fmt.Errorf("missed its target: %s", what))
	}
	return err
}

// checkDisk refuses now what would otherwise fail half an hour in.
func checkDisk(dirs ...string) error {
	need := 20 * units.GiB
	for _, large := range []string{"BenchmarkImageToExt4TenTimes", "BenchmarkPackTenTimesTheSize"} {
		if chosen, _ := regexp.MatchString(flag.Lookup("test.bench").Value.String(), large); chosen {
			need = 65 * units.GiB
		}
	}
	for _, dir := range dirs {
		if _, free, ok := diskspace.Measure(dir); ok && free < need {
			return fmt.Errorf("%s has %s free, and these benchmarks need %s: make room, set TMPDIR and SBX_BENCH_HOME, or choose fewer with BENCH=REGEXP",
				dir, units.FormatSize(free), units.FormatSize(need))
		}
	}
	return nil
}

func setUp() error {
	cache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	benchHome = cmp.Or(os.Getenv("SBX_BENCH_HOME"), filepath.Join(cache, "sbxkit-dev", "bench"))
	if err := cmp.Or(os.MkdirAll(benchHome, 0o700), checkDisk(benchHome, os.TempDir())); err != nil {
		return err
	}
	if workDir, err = os.MkdirTemp("", "sbx-bench-"); err != nil {
		return err
	}
	binDir, err = testbin.SetUp(workDir)
	return err
}

// tool prepares sbxbuild or sbxpull, with home as its $SBX_HOME.
func tool(home, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(binDir, name), args...)
	cmd.Env = append(os.Environ(), "SBX_HOME="+home)
	return cmd
}

// run returns the trimmed output of a command that must succeed.
func run(b *testing.B, cmd *exec.Cmd) string {
	b.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		b.Fatalf("%s: %v\n%s", cmd, err, stderr.Bytes())
	}
	return strings.TrimSpace(string(out))
}

// shell runs a bash script, whose $1, $2 and so on are args.
func shell(b *testing.B, script string, args ...string) string {
	b.Helper()
	return run(b, exec.Command("bash", append([]string{"-eo", "pipefail", "-c", script, "bench"}, args...)...))
}

// baseImage returns a Debian image that scripts/base-image knows, such as "terminal".
func baseImage(b *testing.B, kind string) string {
	return run(b, exec.Command("../scripts/base-image", kind))
}

// build makes a template in benchHome, and returns ref.
func build(b *testing.B, ref, recipe string, flags ...string) string {
	run(b, tool(benchHome, "sbxbuild", append([]string{"build", recipe, "-t", ref}, flags...)...))
	return ref
}

// shipped builds "terminal" or "chromium", and returns its local reference.
func shipped(b *testing.B, name string) string {
	return build(b, name+":latest", "../templates/"+name, "--from", baseImage(b, name))
}

// exported returns a directory with the four files of a template in benchHome.
// Benchmarks share it, and must not change it.
func exported(b *testing.B, ref string) string {
	dir := filepath.Join(workDir, "export", ref)
	if _, err := os.Stat(dir); err != nil {
		run(b, tool(benchHome, "sbxpull", "export", ref, dir))
	}
	return dir
}
