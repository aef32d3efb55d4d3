package builder

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/version"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// gatherInputs finds all that the build needs, so that it fails early if it will fail.
func (b *build) gatherInputs(ctx context.Context, _ *Stage) (err error) {
	if err := b.chooseVMM(); err != nil {
		return err
	}
	if err := b.gateHosts(); err != nil {
		return err
	}
	open := b.openSource
	if b.recipe.Base != "" {
		open = b.openParent
	}
	if err := open(ctx); err != nil {
		return err
	}
	if err := checkImageCommands(b.recipe, processOf(b.source.settings, b.recipe)); err != nil {
		return err
	}
	if b.parent == nil {
		if b.kernel, err = kernel.LoadVia(ctx, b.opts.Kernel, b.dirs.Kernels(), b.stores.images, logging.New(b.log.Printf)); err != nil {
			return err
		}
		if b.recipe.NoModules {
			b.kernel = b.kernel.WithoutLibrary()
		}
	}
	if b.inputs, err = b.digestInputs(); err != nil {
		return err
	}
	return b.findBase(ctx)
}

func (b *build) chooseVMM() error {
	choice, err := platform.Choose(b.dirs, b.opts.VMM)
	if err != nil {
		return err
	}
	b.driver, b.cpuTemplate = platform.Jailed(choice.Driver, b.stores.config.Jail), b.recipe.CPUTemplate
	info := b.driver.Info()
	if choice.FellBack && isSet(b.opts.Push) {
		return invalidf("Firecracker cannot run here (%s), and hosts that run it refuse what QEMU builds: to push such a template anyway, add --vmm qemu", choice.Reason)
	}
	if choice.FellBack {
		b.log.Printf("    using QEMU, since Firecracker cannot run here: %s", choice.Reason)
	}
	if info.Emulated {
		b.log.Printf("    emulation is for development, and is no security boundary")
	}
	if info.Name == qemu.Name && b.cpuTemplate != "" {
		b.warn("cpu_template is for Firecracker, so this build ignores it")
		b.cpuTemplate = ""
	}
	if err := b.describePlatform(nil); err != nil {
		return err
	}
	if warning := platform.TemplateWarning(b.platform); warning != "" {
		b.warn("%s", warning)
	}
	return mark(platform.CheckTemplate(b.platform), ErrInvalid)
}

// describePlatform notes what the template is tied to. guestCPUInfo is nil before the boot.
func (b *build) describePlatform(guestCPUInfo []byte) (err error) {
	if b.platform, err = platform.Describe(b.driver, guestCPUInfo, b.cpuTemplate); b.cpuTemplate != "" {
		b.platform.CPUModels = b.recipe.CPUModels
	}
	return err
}

// gateHosts checks the platform against the hosts that the build is for. It is
// called again after the boot, when the CPU that the guest sees is known.
func (b *build) gateHosts() error {
	for _, file := range b.opts.For {
		profile, err := platform.ReadProfile(file)
		if err != nil {
			return mark(err, ErrInvalid)
		}
		if err := profile.Accepts(b.platform, platform.Overrides{}); err != nil {
			return b.gate("for "+file, false, "%v", err)
		}
		_ = b.gate("for "+file, true, "that host can restore the template")
	}
	return nil
}

// digestInputs covers all that a template depends on but what the guest
// downloads, and the values of secrets.
func (b *build) digestInputs() (digest.Digest, error) {
	agentPath, err := boot.AgentPath()
	if err != nil {
		return "", err
	}
	agent, err := os.ReadFile(agentPath)
	if err != nil {
		return "", fmt.Errorf("reading the guest agent: %w", err)
	}
	scripts := map[string]digest.Digest{}
	for path, data := range scriptsOf(b.recipe) {
		scripts[path] = digest.FromBytes(data)
	}
	// A program may have changed the recipe since it was read. Where it is does not count.
	settings := *b.recipe
	settings.Path, settings.Dockerfile, settings.Context, settings.Warnings = "", "", "", nil
	inputs, err := json.Marshal([]any{
		toolIdentity(), digest.FromBytes(agent), b.kernel.Digest, b.platform,
		b.opts.Tag.Name(), b.recipe.Text, settings, scripts, b.source.key, b.opts.Allow,
		// A template has been searched only for the secrets that its build had.
		slices.Sorted(maps.Keys(b.opts.Secrets)),
	})
	return digest.FromBytes(inputs), err
}

// toolIdentity tells builds of sbxkit apart, those that no version names too.
func toolIdentity() string {
	identity := version.String()
	if info, err := os.Stat("/proc/self/exe"); err == nil && (identity == "devel" || strings.HasSuffix(identity, "+dirty")) {
		identity += fmt.Sprint(" ", info.Size(), " ", info.ModTime().UnixNano())
	}
	return identity
}

// lastBuild returns the template under the local tag if it can stand for this
// build: its inputs were the same, and it inherits from nothing that this build
// would not. Any trouble in reading it only means building again.
func (b *build) lastBuild(ctx context.Context) (none packed) {
	if b.opts.NoCache || b.opts.NoBase {
		return none
	}
	ctx, cancel := withDeadline(ctx, shortStage)
	defer cancel()
	store, variants, err := b.stores.resolve(ctx, b.opts.Tag)
	if err != nil {
		return none
	}
	last, err := snapshotfmt.Open(ctx, store, variants[0].Manifest)
	if err != nil || last.Config.Provenance.Inputs != b.inputs.String() {
		return none
	}
	stats, err := last.Stats(ctx)
	switch {
	case err != nil:
		return none
	case b.base != nil && b.base.Manifest.Digest == last.Manifest.Digest:
	case b.parent != nil && b.base == b.parent.stored: // it is among the inputs
	case b.base == nil && stats.Inherited == 0:
	default:
		return none
	}
	if whole(ctx, store, last.Manifest.Blobs()) != nil {
		return none
	}
	return packed{manifest: variants[0].Manifest, store: store}
}
