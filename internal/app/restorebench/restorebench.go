// Package restorebench times `sbxpull start` from outside, as its user waits for it.
package restorebench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"time"

	godigest "github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// The timings that are not the supervisor's own phases.
const (
	// Process is what the phases leave of Ready: the tool's own start and end.
	Process = "process"
	// Ready runs from the launch of `sbxpull start` to its end.
	Ready = "ready"
	// Checked runs from the same launch to the end of the template's check.
	Checked = "checked"
)

// Options say what to time.
type Options struct {
	Host    host.Options
	Sbxpull string // the program
	Ref     string
	// Flags are added to each start.
	Flags []string
	// There are Runs rounds of Parallel starts, after one start that is not counted.
	Runs, Parallel int
	Check, Evict   bool
}

// Result holds the timings, in the order of a start.
type Result struct {
	Ref       string   `json:"ref"`
	VMM       string   `json:"vmm"`
	Emulated  bool     `json:"emulated"`
	Starts    int      `json:"starts"`
	Parallel  int      `json:"parallel"`
	PageCache string   `json:"pageCache"` // "warm" or "evicted"
	Timings   []Timing `json:"timings"`
}

// Timing is one phase over all starts.
type Timing struct {
	Name string        `json:"name"`
	P50  time.Duration `json:"p50Nanos"`
	P95  time.Duration `json:"p95Nanos"`
	P99  time.Duration `json:"p99Nanos"`
}

type bench struct {
	Options
	host  *host.Host
	lease *cache.Lease
}

// Run pulls the template if it is missing, and times its starts.
func Run(ctx context.Context, opts Options) (*Result, error) {
	h, err := host.Open(opts.Host)
	if err != nil {
		return nil, err
	}
	b := &bench{Options: opts, host: h}
	// The first start brings the template, and refuses what a start would.
	first, err := h.Start(ctx, opts.Ref, host.StartOptions{Ephemeral: true})
	if err != nil {
		return nil, err
	}
	if err := first.Stop(ctx); err != nil {
		return nil, err
	}
	if b.lease, err = b.files(ctx, first.Info().Digest); err != nil {
		return nil, err
	}
	defer b.lease.Close()
	config := b.lease.Bundle.Config
	if opts.Check && config.Check == nil {
		return nil, errors.New("the template has no check to time: add one to its recipe, or drop --check")
	}

	var samples [][]host.Phase
	for range opts.Runs {
		round, err := b.round(ctx)
		if err != nil {
			return nil, err
		}
		samples = append(samples, round...)
	}
	result := &Result{
		Ref: opts.Ref, VMM: config.Platform.VMM, Emulated: config.Platform.Emulated,
		Starts: len(samples), Parallel: opts.Parallel, PageCache: "warm", Timings: summarize(samples),
	}
	if opts.Evict {
		result.PageCache = "evicted"
	}
	return result, nil
}

func (b *bench) files(ctx context.Context, digest string) (*cache.Lease, error) {
	dirs, err := home.Find(b.Host.Home)
	if err != nil {
		return nil, err
	}
	ref, err := registry.ParseRef(b.Ref)
	if err != nil {
		return nil, err
	}
	settings, err := config.Load(dirs)
	if err != nil {
		return nil, err
	}
	return cache.Open(dirs, settings).Acquire(ctx, ref.WithDigest(godigest.Digest(digest)), cache.Options{})
}

// round starts from a host at rest: the last round's spare disks are replaced.
func (b *bench) round(ctx context.Context) ([][]host.Phase, error) {
	err := scratch.Refill(b.lease.SpareDir, b.lease.Bundle.Scratch)
	for _, name := range snapshotfmt.FileNames() {
		if b.Evict {
			err = errors.Join(err, evict(b.lease.Bundle.Path(name)))
		}
	}
	if err != nil {
		return nil, err
	}
	samples, sandboxes := make([][]host.Phase, b.Parallel), make([]*host.Sandbox, b.Parallel)
	var group errgroup.Group
	for i := range samples {
		group.Go(func() (err error) {
			sandboxes[i], samples[i], err = b.start(ctx)
			return err
		})
	}
	err = group.Wait()
	for _, sandbox := range sandboxes {
		if sandbox != nil {
			err = errors.Join(err, sandbox.Stop(context.WithoutCancel(ctx)))
		}
	}
	return samples, errors.Join(err, ctx.Err())
}

func evict(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	// Only clean pages can be dropped.
	return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
}

func (b *bench) command() *exec.Cmd {
	// The time-to-live cleans up if this process is killed.
	args := append([]string{"start", "--json", "--no-daemon", "--ttl=10m"}, b.Flags...)
	for _, key := range b.Host.Keys {
		args = append(args, "--key="+key)
	}
	cmd := exec.Command(b.Sbxpull, append(args,
		fmt.Sprintf("--allow-emulated=%t", b.Host.AllowEmulated), fmt.Sprintf("--allow-other-host=%t", b.Host.AllowOtherHost), "--", b.Ref)...)
	if b.Host.Home != "" {
		cmd.Env = append(os.Environ(), "SBX_HOME="+b.Host.Home)
	}
	return cmd
}

func (b *bench) start(ctx context.Context) (*host.Sandbox, []host.Phase, error) {
	cmd := b.command()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	began := time.Now()
	out, err := cmd.Output()
	ready := time.Since(began)
	var info host.SandboxInfo
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	if err := json.Unmarshal(out, &info); err != nil {
		return nil, nil, err
	}
	rest := ready
	for _, phase := range info.Phases {
		rest -= phase.Took
	}
	phases := slices.Concat([]host.Phase{{Name: Process, Took: rest}}, info.Phases, []host.Phase{{Name: Ready, Took: ready}})
	sandbox, err := b.host.Sandbox(info.ID)
	if err == nil && b.Check {
		err = check(ctx, sandbox, b.lease.Bundle.Config.Check)
		phases = append(phases, host.Phase{Name: Checked, Took: time.Since(began)})
	}
	return sandbox, phases, err
}

func check(ctx context.Context, sandbox *host.Sandbox, command *snapshotfmt.Command) error {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(command.Timeout, 5*time.Minute))
	defer cancel()
	var output printable.Tail
	exit, err := sandbox.Exec(ctx, host.Command{Argv: command.Argv, User: command.User, Stdout: &output, Stderr: &output})
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("the check failed with status %d%s", exit.Code, output.Quote("its last output"))
	}
	return err
}

func summarize(samples [][]host.Phase) (timings []Timing) {
	byName := map[string][]time.Duration{}
	for _, phase := range slices.Concat(samples...) {
		byName[phase.Name] = append(byName[phase.Name], phase.Took)
	}
	for _, phase := range samples[0] {
		all := byName[phase.Name]
		timings = append(timings, Timing{phase.Name, Percentile(all, 50), Percentile(all, 95), Percentile(all, 99)})
	}
	return timings
}

// Percentile is by nearest rank, so it is always a time that was measured.
func Percentile(times []time.Duration, p int) time.Duration {
	return slices.Sorted(slices.Values(times))[(len(times)*p+99)/100-1]
}
