package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// BenchmarkPoolClaim times a claim beside a direct restore, through the Go APIs
// and as whole processes.
func BenchmarkPoolClaim(b *testing.B) {
	ref, ctx := shipped(b, "chromium"), b.Context()
	h, err := host.Open(host.Options{Home: benchHome})
	fatal.If(b, err)
	daemon := serve(b, ref, 1)
	round := func(start func() (id string)) func() time.Duration {
		return func() time.Duration {
			awaitFull(b, daemon)
			var id string
			took := timed(func() { id = start() })
			run(b, tool(benchHome, "sbxpull", "stop", id))
			return took
		}
	}
	const rounds = 11
	times := medians(rounds,
		round(func() string {
			s, err := daemon.Claim(ctx, ref, host.StartOptions{})
			fatal.If(b, err)
			return s.ID()
		}),
		round(func() string {
			s, err := h.Start(ctx, ref, host.StartOptions{})
			fatal.If(b, err)
			return s.ID()
		}),
		round(func() string { return run(b, tool(benchHome, "sbxpull", "start", ref)) }),
		round(func() string { return run(b, tool(benchHome, "sbxpull", "start", "--no-daemon", ref)) }),
	)
	if pool := awaitFull(b, daemon); pool.Hits != 2*rounds {
		b.Fatalf("not every claim came from the pool: %+v", pool)
	}
	compareTimes(b, "Claim from a pool, through the daemon's API", times[0], "`host.Start`", times[1], 0.25)
	compareTimes(b, "Claim from a pool, as `sbxpull start`", times[2], "with `--no-daemon`", times[3], 0.25)
}

// serve runs the daemon in benchHome until the benchmark ends.
func serve(b *testing.B, ref string, size int) *client.Client {
	wanted := filepath.Join(b.TempDir(), "wanted.yaml")
	fatal.If(b, os.WriteFile(wanted, fmt.Appendf(nil, "[{ref: %q, pool: %d}]", ref, size), 0o644))
	cmd := tool(benchHome, "sbxpull", "serve", "-f", wanted, "--interval", "1h")
	fatal.If(b, cmd.Start())
	b.Cleanup(func() {
		fatal.If(b, cmd.Process.Signal(syscall.SIGTERM))
		fatal.If(b, cmd.Wait())
	})
	dirs, err := home.Find(benchHome)
	fatal.If(b, err)
	daemon, err := client.New(dirs.DaemonSocket())
	fatal.If(b, err)
	return daemon
}

func awaitFull(b *testing.B, daemon *client.Client) host.PoolStatus {
	for deadline := time.Now().Add(5 * time.Minute); ; time.Sleep(20 * time.Millisecond) {
		pools, err := daemon.Pools(b.Context())
		if err == nil && pools[0].Ready && pools[0].Idle == pools[0].Size {
			time.Sleep(400 * time.Millisecond) // for the new sandbox's housekeeping
			return pools[0]
		}
		if time.Now().After(deadline) {
			b.Fatalf("the pool did not fill: %+v, %v", pools, err)
		}
	}
}

// BenchmarkIdleClones adds up the proportional set size of every VMM and supervisor.
func BenchmarkIdleClones(b *testing.B) {
	const clones, idleTime = 20, 10 * time.Second
	for _, name := range []string{"terminal", "chromium"} {
		b.Run(name, func(b *testing.B) {
			ref := shipped(b, name)
			private := clones * nonZeroBytes(b, filepath.Join(exported(b, ref), "memory"))
			var pids []int
			for range clones {
				var info host.SandboxInfo
				fatal.If(b, json.Unmarshal([]byte(run(b, tool(benchHome, "sbxpull", "start", "--json", ref))), &info))
				b.Cleanup(func() { run(b, tool(benchHome, "sbxpull", "stop", info.ID)) })
				pids = append(pids, info.PID, info.VMMPID)
			}
			time.Sleep(idleTime)
			var total int64
			for _, pid := range pids {
				total += pss(b, pid)
			}
			compareSizes(b, fmt.Sprintf("Memory (PSS) of %d idle %s clones", clones, name), total, "private copies of non-zero pages", private, 1.0/3)
			if name == "terminal" {
				bound(b, "That of each, with its VMM and supervisor", units.FormatSize(total/clones), "20 MiB", total/clones <= 20*units.MiB)
			}
		})
	}
}

func pss(b *testing.B, pid int) (kib int64) {
	rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	fatal.If(b, err)
	_, rest, _ := strings.Cut(string(rollup), "\nPss:")
	_, err = fmt.Sscan(rest, &kib)
	fatal.If(b, err)
	return kib << 10
}

func nonZeroBytes(b *testing.B, path string) (total int64) {
	f, err := os.Open(path)
	fatal.If(b, err)
	defer f.Close()
	var page, zero [4096]byte
	for {
		_, err := io.ReadFull(f, page[:])
		if errors.Is(err, io.EOF) {
			return total
		}
		if fatal.If(b, err); page != zero {
			total += int64(len(page))
		}
	}
}
