package boot

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Standby is a guest that was saved after its boot, before it had seen an image
// or run a command. Restoring it takes the place of a boot, with any drives.
type Standby struct{ Memory, State string }

// SaveStandby boots a guest with spec's kernel and hardware, and saves it in spec.Dir.
func SaveStandby(ctx context.Context, spec Spec) (Standby, error) {
	spec.Rootfs, spec.Project, spec.State, spec.Step, spec.Standby = "", "", "", false, nil
	m, err := start(ctx, spec, func(m *VM, ctx context.Context, _ Spec) error { return m.Explain(m.Guest.Standby(ctx)) })
	if err != nil {
		return Standby{}, err
	}
	defer m.Close()
	saved := Standby{filepath.Join(spec.Dir, snapshotfmt.FileMemory), filepath.Join(spec.Dir, snapshotfmt.FileVMState)}
	return saved, m.save(ctx, saved.Memory, saved.State)
}

// StandbyKey is the same for specs that can share a Standby. It changes when the
// host restarts, since its CPU or kernel may then be another.
func (spec Spec) StandbyKey() (string, error) {
	agentPath, err := AgentPath()
	if err != nil {
		return "", err
	}
	agent, agentErr := os.ReadFile(agentPath)
	hostBoot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	vmm := spec.Driver.Info()
	key, err := json.Marshal([]any{
		hostBoot, kernel.Stamp("/proc/self/exe"), vmm, kernel.Stamp(vmm.Path), digest.FromBytes(agent), spec.Kernel.Digest,
		spec.CPUs, spec.Memory, spec.Disk, spec.CPUTemplate,
	})
	return string(key), errors.Join(agentErr, bootErr, err)
}
