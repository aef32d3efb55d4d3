// Package selftest takes a tiny template through a sandbox's whole life on this
// machine. It needs no image and no store, and leaves no template or sandbox behind.
package selftest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/doctor"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/base/version"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
)

const (
	template     = "selftest"
	recipeText   = "name: " + template + "\ndockerfile: Dockerfile\nmemory: 256MiB\ndisk: 256MiB\nnetwork: none\n"
	dockerfile   = "FROM scratch\nCOPY Dockerfile /\n"
	phaseTimeout = 10 * time.Minute
)

// testFiles are on the guest's disk and in its memory.
var testFiles = []string{"/written", "/dev/shm/written"}

type test struct {
	Report
	// dirs are the user's, and home is the test's own, on the same filesystem.
	dirs          home.Dirs
	home          string
	wanted        string // the VMM
	kernel        string
	host          *host.Host
	source, clone *host.Sandbox
	content       []byte
}

// Run tests the VMM that vmm names, as a build's option does. A phase that fails is
// in the report. The error is for what kept the test from starting, or from cleaning up.
func Run(ctx context.Context, dirs home.Dirs, vmm string) (_ *Report, err error) {
	t := &test{Report: Report{Version: version.String()}, dirs: dirs, wanted: vmm}
	if t.Profile, err = platform.HostProfile(dirs); err != nil {
		return nil, err
	}
	checks, err := doctor.Builder(ctx, dirs)
	if err != nil {
		return nil, err
	}
	t.Checks = checks.Checks
	for _, phase := range []struct {
		name string
		run  func(context.Context) ([]Phase, error)
	}{
		{"prepare", t.prepare}, {"build", t.build}, {"unpack", t.unpack}, {"restore", t.restore}, {"write", t.write},
		{"fork", t.fork}, {"check both", t.checkBoth}, {"pause", t.pause}, {"resume", t.resume}, {"check again", t.checkBoth},
	} {
		if !t.time(ctx, phase.name, phase.run) {
			break
		}
	}
	return &t.Report, errors.Join(context.Cause(ctx), t.cleanUp(context.WithoutCancel(ctx)))
}

func (t *test) time(ctx context.Context, name string, run func(context.Context) ([]Phase, error)) (ok bool) {
	ctx, cancel := context.WithTimeout(ctx, phaseTimeout)
	defer cancel()
	began := time.Now()
	parts, err := run(ctx)
	phase := Phase{Name: name, Duration: time.Since(began), Parts: parts}
	if err != nil {
		phase.Error = err.Error()
	}
	t.Phases = append(t.Phases, phase)
	return err == nil
}

func (t *test) prepare(ctx context.Context) ([]Phase, error) {
	choice, err := t.Profile.Choose(t.wanted)
	if err != nil {
		return nil, err
	}
	t.VMM = choice.Driver.Info()
	k, err := kernel.Load(ctx, "", t.dirs.Kernels(), nil)
	if err != nil {
		return nil, err
	}
	t.kernel, t.GuestKernel = k.Path, k.Release
	if t.home, err = os.MkdirTemp(t.dirs.Cache, template); err != nil {
		return nil, err
	}
	return nil, t.copyJailSettings()
}

// copyJailSettings leaves the rest of the configuration, whose keys would refuse the template.
func (t *test) copyJailSettings() error {
	user, err := config.Load(t.dirs)
	if err != nil {
		return err
	}
	settings := map[string]any{"allow_emulated": true, "cgroup_parent": "/" + user.Jail.CgroupParent}
	if user.Jail.CPUWeight > 0 {
		settings["cpu_weight"] = user.Jail.CPUWeight
	}
	if user.Jail.MemoryRoom > 0 {
		settings["vmm_memory"] = fmt.Sprint(user.Jail.MemoryRoom>>20, "MiB")
	}
	text, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	return os.WriteFile(home.Dirs{Config: t.home}.ConfigFile(), text, 0o600)
}

func (t *test) build(ctx context.Context) (parts []Phase, err error) {
	dir := filepath.Join(t.home, "recipe")
	if err := errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(dockerfile), 0o644)); err != nil {
		return nil, err
	}
	r, err := recipe.Parse(filepath.Join(dir, "template.yaml"), []byte(recipeText))
	if err != nil {
		return nil, err
	}
	result, err := builder.Build(ctx, builder.Options{Recipe: r, Home: t.home, VMM: t.VMM.Name, Kernel: t.kernel})
	if err != nil {
		return nil, t.keepLog(result, err)
	}
	for _, stage := range result.Stages {
		parts = append(parts, Phase{Name: stage.Name, Duration: stage.Duration})
	}
	return parts, nil
}

// keepLog moves the log that a failed build names to where it outlasts the test.
func (t *test) keepLog(result *builder.Result, failure error) error {
	if result == nil || result.Log == "" {
		return failure
	}
	kept := filepath.Join(t.dirs.Logs(), filepath.Base(result.Log))
	if os.MkdirAll(t.dirs.Logs(), 0o700) != nil || sparse.Copy(kept, result.Log) != nil {
		return failure
	}
	return errors.New(strings.ReplaceAll(failure.Error(), result.Log, kept))
}

func (t *test) unpack(ctx context.Context) (_ []Phase, err error) {
	if t.host, err = host.Open(host.Options{Home: t.home}); err == nil {
		_, err = t.host.Pull(ctx, template)
	}
	return nil, err
}

func (t *test) restore(ctx context.Context) (_ []Phase, err error) {
	t.source, err = t.host.Start(ctx, template, host.StartOptions{TTL: time.Hour})
	return wayToReady(t.source), err
}

func wayToReady(s *host.Sandbox) (parts []Phase) {
	if s == nil {
		return nil
	}
	for _, phase := range s.Info().Phases {
		parts = append(parts, Phase{Name: phase.Name, Duration: phase.Took})
	}
	return parts
}

func (t *test) write(ctx context.Context) ([]Phase, error) {
	t.content = make([]byte, 1<<20)
	_, _ = rand.Read(t.content) // it never fails
	for _, path := range testFiles {
		if err := t.source.WriteFile(ctx, path, t.content, 0o644); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func (t *test) fork(ctx context.Context) ([]Phase, error) {
	forks, err := t.source.Fork(ctx, 1, host.StartOptions{})
	if err != nil {
		return nil, err
	}
	t.clone = forks[0]
	return wayToReady(t.clone), nil
}

func (t *test) pause(ctx context.Context) ([]Phase, error) {
	_, err := t.clone.Pause(ctx, host.SnapshotOptions{})
	return nil, err
}

func (t *test) resume(ctx context.Context) ([]Phase, error) {
	resumed, err := t.host.Resume(ctx, t.clone.ID(), host.StartOptions{})
	if err != nil {
		return nil, err
	}
	t.clone = resumed
	return wayToReady(resumed), nil
}

func (t *test) checkBoth(ctx context.Context) ([]Phase, error) {
	for name, s := range map[string]*host.Sandbox{"the source": t.source, "the fork": t.clone} {
		for _, path := range testFiles {
			got, err := s.ReadFile(ctx, path, int64(len(t.content)))
			if err != nil {
				return nil, fmt.Errorf("reading %s in %s: %w", path, name, err)
			}
			if !bytes.Equal(got, t.content) {
				return nil, fmt.Errorf("%s in %s is not what was written", path, name)
			}
		}
	}
	return nil, nil
}

func (t *test) cleanUp(ctx context.Context) (err error) {
	for _, s := range []*host.Sandbox{t.source, t.clone} {
		if s != nil {
			err = errors.Join(err, s.Stop(ctx))
		}
	}
	return errors.Join(err, os.RemoveAll(t.home))
}
