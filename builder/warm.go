package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/version"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/probe"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// warmUp boots the image, runs the recipe's commands in it, and takes the snapshot.
func (b *build) warmUp(ctx context.Context) error {
	if r := b.recipe; r.Start == nil && r.Warmup == nil && len(b.source.settings.ExposedPorts) > 0 {
		b.warn(`the image exposes a port, but the recipe has no "start", so no server is warm in the snapshot: add "start: image" and "ready"`)
	}
	var m *boot.VM
	var v vm
	err := b.stage(ctx, "boot", shortStage, func(ctx context.Context, _ *Stage) (err error) {
		if m, err = b.boot(ctx); err == nil {
			v = vm{m.Guest, b.config(), m.Explain}
			err = cmp.Or(b.checkNetwork(m.Offline), m.Explain(b.prepare(ctx, v)))
		}
		return err
	})
	if m != nil {
		defer m.Close()
	}
	if err != nil {
		return err
	}
	if err := b.runRecipe(ctx, v); err != nil {
		return b.blameDisk(ctx, withNote(err, m.Offline))
	}
	return b.stage(ctx, "snapshot", shortStage, func(ctx context.Context, _ *Stage) (err error) {
		if b.bundle, err = m.Snapshot(ctx); err != nil {
			return err
		}
		taken := b.bundle.Config
		taken.Platform.CPUModels = b.platform.CPUModels
		v.config.Platform, v.config.Machine, v.config.Agent = taken.Platform, taken.Machine, taken.Agent
		v.config.Created = time.Now().UTC()
		b.bundle.Config, b.platform = v.config, taken.Platform
		return b.gateHosts()
	})
}

// bootSpec describes the recipe's machine, for the snapshot and for Dockerfile steps.
func (b *build) bootSpec() boot.Spec {
	r := b.recipe
	return boot.Spec{
		Driver: b.driver, Kernel: b.kernel, CPUs: r.CPUs, Memory: r.Memory, Disk: r.Disk, Shm: r.Shm, CPUTemplate: b.cpuTemplate,
		Network: b.opts.network(), Console: b.log.Quiet("console").Stream(),
	}
}

func (b *build) boot(ctx context.Context) (_ *boot.VM, err error) {
	spec := b.bootSpec()
	spec.Rootfs, spec.Library, spec.Volumes = b.rootfs, true, b.config().Process.Volumes
	if spec.Dir, err = b.subdir(); err != nil {
		return nil, err
	}
	return boot.Start(ctx, spec)
}

// config returns all of the template's config that is known before the snapshot.
func (b *build) config() *snapshotfmt.Config {
	r := b.recipe
	process := processOf(b.source.settings, r)
	config := &snapshotfmt.Config{
		FormatVersion: snapshotfmt.Version, Name: b.opts.Tag.Name(), Process: process,
		Machine: snapshotfmt.Machine{CPUs: r.CPUs, Memory: r.Memory, Disk: r.Disk, Shm: r.Shm},
		Start:   resolve(r.Start, process), OnRestore: resolve(r.OnRestore, process), Check: resolve(r.Check, process), SuggestedAllow: r.Allow,
		Provenance: snapshotfmt.Provenance{
			Source: b.source.name, SourceDigest: b.source.digest, Recipe: r.Text,
			Kernel: b.kernel.Release, KernelDigest: b.kernel.Digest, Tool: version.String(), Inputs: b.inputs.String(),
		},
	}
	if r.Ready != nil {
		config.ReadyURL = r.Ready.HTTP
	}
	return config
}

// prepare finds what would fail later on, before the slow stages and not after them.
func (b *build) prepare(ctx context.Context, v vm) error {
	if len(b.opts.For) > 0 {
		if err := b.gateGuestCPU(ctx, v); err != nil {
			return err
		}
	}
	return b.installCommands(ctx, v)
}

func (b *build) installCommands(ctx context.Context, v vm) error {
	for _, c := range commandsOf(b.recipe) {
		if err := b.checkRunnable(ctx, v, c); err != nil {
			return err
		}
	}
	return installScripts(ctx, v.Client, b.recipe)
}

func (b *build) gateGuestCPU(ctx context.Context, v vm) error {
	cpuInfo, err := v.ReadFile(ctx, "/proc/cpuinfo", 1<<20)
	if err == nil {
		err = b.describePlatform(cpuInfo)
	}
	if err != nil {
		return err
	}
	return b.gateHosts()
}

func (b *build) checkRunnable(ctx context.Context, v vm, c *recipe.Command) error {
	if resolve(c, v.config.Process).Argv[0] != shell {
		return nil
	}
	if _, err := v.ReadFile(ctx, shell, 0); errors.Is(err, fs.ErrNotExist) {
		return invalidf(`%s: the image has no shell (%s): write the command as a list, like ["/app", "--flag"]`, b.place(c), shell)
	}
	return nil
}

// runRecipe runs start, ready and warmup, and lets the guest settle.
func (b *build) runRecipe(parent context.Context, v vm) error {
	r := b.recipe
	// The death of the start command ends whichever stage is under way.
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	var service *service
	var err error
	begun := time.Now()
	if r.Start != nil {
		err = b.stage(ctx, "start", shortStage, func(stageCtx context.Context, _ *Stage) error {
			service = b.startService(ctx, v, fail)
			return service.await(stageCtx, r.Ready == nil && r.Warmup == nil)
		})
	}
	if err == nil && r.Ready != nil {
		err = b.stage(ctx, "ready", r.Ready.Timeout, func(ctx context.Context, _ *Stage) error { return b.awaitReady(ctx, v) })
	}
	failed := r.Start
	if err == nil && r.Warmup != nil {
		failed = r.Warmup
		err = b.stage(ctx, "warmup", 0, func(ctx context.Context, stage *Stage) (err error) {
			stage.Output, err = v.run(ctx, resolve(r.Warmup, v.config.Process), b.log.Live("warmup"))
			return commandError(b.place(r.Warmup), err, stage.Output)
		})
	}
	if err == nil && r.Ready != nil {
		err = b.settle(ctx, v, time.Since(begun))
	}
	if service != nil {
		err = b.releaseService(parent, v, service, err)
	}
	if err != nil {
		b.offerShell(parent, v.Client, v.command(cmp.Or(resolve(failed, v.config.Process), new(snapshotfmt.Command))), err)
		return err
	}
	return b.recordUser(ctx, v)
}

func (b *build) awaitReady(ctx context.Context, v vm) error {
	ready := b.recipe.Ready
	var probes []probe.Func
	if ready.TCP != 0 {
		probes = append(probes, probe.TCP(v.Dial, ready.TCP))
	}
	if ready.HTTP != "" {
		probes = append(probes, probe.HTTP(v.Dial, ready.HTTP))
	}
	if c := ready.Command; c != nil {
		probes = append(probes, func(ctx context.Context) error {
			output, err := v.run(ctx, resolve(c, v.config.Process), b.log.Quiet("ready"))
			return commandError(b.place(c), err, output)
		})
	}
	for _, p := range probes {
		if err := await(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

// recordUser comes last, since a warm-up that runs as root may add the user.
func (b *build) recordUser(ctx context.Context, v vm) error {
	ctx, cancel := withDeadline(ctx, shortStage)
	defer cancel()
	process := &v.config.Process
	account, err := v.Lookup(ctx, process.User)
	if err != nil {
		return b.stageError(ctx, "snapshot", fmt.Errorf("the template's user: %w", v.explain(err)))
	}
	process.UID, process.GID = account.UID, account.GID
	return nil
}
