// Package boot starts a VM from an image and a kernel, and takes its first snapshot.
package boot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Where a booted guest sees its drives.
const (
	rootfsDevice  = "/dev/vda"
	scratchDevice = "/dev/vdb"
	ProjectDevice = "/dev/vdc"
	StateDevice   = "/dev/vdd"
)

// bootTimeout is far above the few seconds that a boot takes even when emulated.
const bootTimeout = 5 * time.Minute

// Spec describes a VM to boot from an image.
type Spec struct {
	Driver vmm.Driver
	Kernel *kernel.Kernel
	// Dir is an existing directory for this VM alone. The caller removes it.
	Dir               string
	CPUs              int
	Memory, Disk, Shm int64
	Rootfs            string
	CPUTemplate       string
	// Scratch, if set, is a writable disk that has been used, in place of an empty one.
	Scratch string
	// Library says that Kernel.AppendLibrary was called on Rootfs.
	Library bool
	// Volumes are the image's.
	Volumes []string
	// Step makes a VM whose changes are exported as a layer, not snapshotted.
	Step bool
	// Standby, if set, is restored in place of a boot. Such a VM cannot be snapshotted.
	Standby *Standby
	// Project and State are optional files behind ProjectDevice and StateDevice.
	Project, State string
	Network        egress.Config
	Console        io.Writer
}

// VM is a guest that was booted.
type VM struct {
	*machine.Machine
	driver  vmm.Driver
	spec    vmm.Spec
	bundle  snapshotfmt.Bundle
	cpuInfo string
	// Offline says why the guest has only loopback, or is nil.
	Offline error
}

// Start returns a running guest, with the image mounted and its network up.
func Start(ctx context.Context, spec Spec) (*VM, error) { return start(ctx, spec, (*VM).setUp) }

// setUpFunc is the first talk with a guest's agent.
type setUpFunc func(*VM, context.Context, Spec) error

func start(ctx context.Context, spec Spec, setUp setUpFunc) (*VM, error) {
	for attempt := 1; ; attempt++ {
		m, err := boot(ctx, spec, setUp)
		if !errors.Is(err, errStaleCode) || attempt == 3 {
			return m, err
		}
		left, _ := os.ReadDir(spec.Dir)
		for _, file := range left {
			if file.Type() == os.ModeSocket || file.Name() == snapshotfmt.FileMemory {
				_ = os.Remove(filepath.Join(spec.Dir, file.Name())) // the next boot reports one that stays
			}
		}
	}
}

// errStaleCode is the emulator's fault: while a booting kernel patches itself,
// another CPU may run the old code, and panic on its breakpoint.
var errStaleCode = errors.New("the emulator ran stale code: try again, or use one CPU")

func boot(ctx context.Context, spec Spec, setUp setUpFunc) (_ *VM, err error) {
	scratch := filepath.Join(spec.Dir, snapshotfmt.FileScratch)
	if spec.Scratch != "" {
		scratch = spec.Scratch
	} else if err := ext4.WriteEmpty(scratch, ext4.EmptyOptions{Size: spec.Disk}); err != nil {
		return nil, fmt.Errorf("making the writable disk: %w", err)
	}
	hardware := snapshotfmt.Machine{CPUs: spec.CPUs, Memory: spec.Memory, Disk: spec.Disk, Shm: spec.Shm, Drives: []snapshotfmt.Drive{
		{Role: snapshotfmt.RoleRootfs, Device: rootfsDevice, ReadOnly: true},
		{Role: snapshotfmt.RoleScratch, Device: scratchDevice},
		{Role: snapshotfmt.RoleProject, Device: ProjectDevice, ReadOnly: true},
		{Role: snapshotfmt.RoleState, Device: StateDevice, Durable: true},
	}}
	vm := machine.Spec(machine.NewID(), spec.Dir, hardware, map[string]string{
		snapshotfmt.RoleRootfs: spec.Rootfs, snapshotfmt.RoleScratch: scratch,
		snapshotfmt.RoleProject: spec.Project, snapshotfmt.RoleState: spec.State,
	})
	if spec.Standby != nil {
		vm.Restore = &vmm.Restore{Memory: spec.Standby.Memory, State: spec.Standby.State}
	} else if vm.Boot, err = spec.fromKernel(); err != nil {
		return nil, err
	}
	process, err := machine.Launch(spec.Driver, vm)
	if err != nil {
		return nil, err
	}
	m := &VM{Machine: machine.Own(spec.Driver, process, spec.Console), driver: spec.Driver, spec: vm}
	m.bundle = snapshotfmt.Bundle{Config: &snapshotfmt.Config{FormatVersion: snapshotfmt.Version, Machine: hardware}, Rootfs: spec.Rootfs, Scratch: scratch}
	if err := m.connect(ctx, spec, setUp); err != nil {
		if err = errors.Join(err, m.Close()); spec.CPUs > 1 && strings.Contains(m.Console().String(), "Oops: int3") {
			err = errors.Join(err, errStaleCode)
		}
		return nil, err
	}
	return m, nil
}

func (spec Spec) fromKernel() (*vmm.Boot, error) {
	agent, err := AgentPath()
	if err != nil {
		return nil, err
	}
	b := &vmm.Boot{Kernel: spec.Kernel.Path, Initrd: filepath.Join(spec.Dir, "initramfs"), CPUTemplate: spec.CPUTemplate, NeverSaved: spec.Step}
	// The kernel passes these on as the agent's environment. Its runtime would take the
	// slow first moments of a clone for a goroutine that hogs the CPU, and signal it.
	b.Args = []string{"GODEBUG=asyncpreemptoff=1,updatemaxprocs=0"}
	if spec.Driver.Info().Name == "firecracker" {
		b.Args = append(b.Args, "SBX_CHANNEL=vsock")
	}
	return b, spec.Kernel.WriteInitramfs(b.Initrd, agent)
}

func (m *VM) connect(ctx context.Context, spec Spec, setUp setUpFunc) error {
	errSlow := fmt.Errorf("the guest did not boot within %v", bootTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, errSlow)
	defer cancel()
	err := m.Connect(ctx)
	if err == nil {
		err = setUp(m, ctx, spec)
	}
	if errors.Is(err, errSlow) {
		return fmt.Errorf("%w%s", err, m.Console().Quote("its console ended with"))
	}
	return err
}

func (m *VM) setUp(ctx context.Context, spec Spec) error {
	setup := wire.Setup{Rootfs: rootfsDevice, Scratch: scratchDevice, Shm: spec.Shm, Step: spec.Step, Volumes: spec.Volumes}
	if spec.Library {
		rootfs, err := os.Stat(spec.Rootfs)
		if err != nil {
			return err
		}
		setup.ModulesOffset, setup.ModulesSize = rootfs.Size()-spec.Kernel.LibrarySize, spec.Kernel.LibrarySize
	}
	if spec.Standby != nil {
		// Or what Setup makes would bear the time of the snapshot.
		if err := m.Guest.Refresh(ctx); err != nil {
			return m.Explain(err)
		}
	}
	info, err := m.Guest.Setup(ctx, setup)
	switch {
	case err != nil:
		return m.Explain(err)
	case info.Protocol != wire.Protocol:
		return fmt.Errorf("sbxagent speaks protocol %d and this program %d: install them together", info.Protocol, wire.Protocol)
	}
	m.bundle.Config.Agent = snapshotfmt.Agent{Protocol: info.Protocol, Capabilities: info.Capabilities}
	m.cpuInfo = info.CPUInfo
	if info.LoopbackOnly {
		m.Offline = fmt.Errorf("the guest has no network, since its kernel %s lacks the tun driver: give --kernel one with CONFIG_TUN", spec.Kernel.Release)
		if len(spec.Network.Policy.Allow) > 0 {
			return m.Offline
		}
	}
	if err := m.Guest.Renew(ctx, "sbxkit-build"); err != nil {
		return m.Explain(err)
	}
	return m.ServeNetwork(spec.Network)
}

// Snapshot ends a booted guest and returns its files, which but for the rootfs
// are in its directory. Of the config it fills Platform, Machine and Agent.
func (m *VM) Snapshot(ctx context.Context) (*snapshotfmt.Bundle, error) {
	bundle, spec := m.bundle, m.spec
	bundle.Memory, bundle.VMState = filepath.Join(spec.Dir, snapshotfmt.FileMemory), filepath.Join(spec.Dir, snapshotfmt.FileVMState)
	var err error
	if bundle.Config.Platform, err = platform.Describe(m.driver, []byte(m.cpuInfo), spec.Boot.CPUTemplate); err != nil {
		return nil, err
	}
	if err := m.save(ctx, bundle.Memory, bundle.VMState); err != nil {
		return nil, err
	}
	return &bundle, nil
}

func (m *VM) save(ctx context.Context, memory, state string) error {
	if err := m.Channel().Quiesce(ctx); err != nil {
		return m.Explain(fmt.Errorf("quieting the guest: %w", err))
	}
	if err := m.VM().Snapshot(ctx, memory, state); err != nil {
		return m.Explain(err)
	}
	return m.Close()
}
