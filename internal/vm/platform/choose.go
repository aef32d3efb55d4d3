package platform

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/cpuinfo"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// Driver makes the driver that info describes, with no probing.
func Driver(info vmm.Info) (vmm.Driver, error) {
	switch info.Name {
	case firecracker.Name:
		return firecracker.New(info), nil
	case qemu.Name:
		return qemu.New(info), nil
	}
	return nil, fmt.Errorf("unknown VMM %q", info.Name)
}

// Choice is the VMM for a build.
type Choice struct {
	Driver vmm.Driver
	// FellBack is set when auto took QEMU, and Reason says why Firecracker cannot run.
	FellBack bool
	Reason   string
}

// Choose picks the VMM that want names: auto (or ""), firecracker or qemu.
func Choose(dirs home.Dirs, want string) (Choice, error) {
	p, err := HostProfile(dirs)
	if err != nil {
		return Choice{}, err
	}
	return p.Choose(want)
}

// Choose is the package's Choose, for the host that p describes.
func (p Profile) Choose(want string) (choice Choice, err error) {
	name := strings.ToLower(want)
	switch name {
	case "", "auto":
		name = firecracker.Name
		if _, err := p.builder(name); err != nil {
			choice.FellBack, choice.Reason, name = true, err.Error(), qemu.Name
		}
	case firecracker.Name, qemu.Name:
	default:
		return choice, fmt.Errorf("unknown VMM %q: use auto, firecracker or qemu", want)
	}
	info, err := p.builder(name)
	switch {
	case err == nil:
		choice.Driver, err = Driver(info)
		return choice, err
	case choice.FellBack:
		return choice, fmt.Errorf("no VMM can run here. Firecracker: %s. QEMU: %w", choice.Reason, err)
	}
	return choice, fmt.Errorf("%s cannot run here: %w", name, err)
}

// builder returns the first version of a VMM that is fit to make snapshots.
func (p Profile) builder(name string) (vmm.Info, error) {
	why := errors.New(p.Unusable[name])
	for _, info := range p.Installed(name) {
		if why = Caution(info); why == nil {
			return info, nil
		}
	}
	return vmm.Info{}, why
}

// Caution says why a VMM may restore what is stored, but neither build nor capture.
func Caution(info vmm.Info) error {
	if info.Name != firecracker.Name {
		return nil
	}
	return firecracker.CheckSnapshots(info)
}

// Jailed returns driver with the given settings for its jail, if it has one.
func Jailed(driver vmm.Driver, jail vmm.Jail) vmm.Driver {
	if driver == nil || driver.Info().Jailer == "" {
		return driver
	}
	info := driver.Info()
	info.Jail = jail
	return firecracker.New(info)
}

// Describe returns what a snapshot that driver takes on this machine is tied
// to. guestCPUInfo is the guest's /proc/cpuinfo, or nil before it has booted.
func Describe(driver vmm.Driver, guestCPUInfo []byte, cpuTemplate string) (snapshotfmt.Platform, error) {
	host, err := hardware()
	if err != nil {
		return snapshotfmt.Platform{}, err
	}
	info := driver.Info()
	p := snapshotfmt.Platform{
		Arch: host.Arch, VMM: info.Name, VMMVersion: info.Version, SnapshotVersion: info.SnapshotVersion,
		Emulated: info.Emulated, CPUTemplate: strings.ToUpper(cpuTemplate),
	}
	if guestCPUInfo != nil {
		p.GuestCPU = recorded(cpuinfo.Parse(bytes.NewReader(guestCPUInfo)))
	}
	if !info.Emulated {
		p.HostKernel, p.HostCPU = host.Kernel, host.CPU
	}
	if strings.HasPrefix(strings.TrimSpace(cpuTemplate), "{") {
		p.CPUTemplate = digest.FromString(cpuTemplate).String()
	}
	return p, nil
}
