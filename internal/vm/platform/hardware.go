package platform

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
)

const (
	variant           = "build a variant on a host like this one"
	variantOrOverride = variant + ", or pass --allow-other-host"
)

func (p Profile) matchHardware(t snapshotfmt.Platform, overrides Overrides) error {
	if p.NoKVM != "" {
		return refuse("the template needs KVM, and %s", p.NoKVM)
	}
	if vendor := cmp.Or(t.HostCPU.Vendor, t.GuestCPU.Vendor); vendor != p.CPU.Vendor {
		return refuse("the template was made on a CPU from %s, and the host's is from %s: %s", vendor, p.CPU.Vendor, variant)
	}
	if missing := missingFlags(t, p.CPU.Flags); len(missing) > 0 {
		return refuse("the guest uses CPU flags that the host lacks (%s): %s, or mask them with a CPU template", strings.Join(missing, " "), variant)
	}
	if err := p.matchCounter(t, overrides); err != nil || overrides.AllowOtherHost {
		return err
	}
	if err := p.matchModel(t); err != nil {
		return err
	}
	// KVM's saved state changes between kernel series, not with their fixes.
	built, _ := release.Parse(t.HostKernel)
	running, _ := release.Parse(p.Kernel)
	if built.Series() != running.Series() {
		return refuse("the template was made under host kernel %s, and the host runs %s: %s", t.HostKernel, p.Kernel, variantOrOverride)
	}
	return nil
}

// matchCounter follows KVM. Without scaling it refuses a guest whose time-stamp
// counter is slower than the host's, and only approximates a faster one.
func (p Profile) matchCounter(t snapshotfmt.Platform, overrides Overrides) error {
	const tolerance = 250e-6
	built, host := float64(t.HostCPU.TSCKHz), float64(p.CPU.TSCKHz)
	if built == 0 || host == 0 || p.CPU.ScalesTSC || math.Abs(built-host) <= built*tolerance {
		return nil
	}
	remedy := variantOrOverride
	if built < host && t.VMM == firecracker.Name { // QEMU goes on at the wrong rate
		remedy = variant
	} else if overrides.AllowOtherHost {
		return nil
	}
	return refuse("the template's time-stamp counter runs at %.1f MHz, and the host's runs at %.1f MHz and cannot be scaled: %s", built/1000, host/1000, remedy)
}

func (p Profile) matchModel(t snapshotfmt.Platform) error {
	built, host := t.HostCPU, p.CPU
	// An older template or profile says nothing of stepping and nesting.
	detailed := built.Stepping != "" && host.Stepping != ""
	// A CPU template hides only what it lists, so its author names the models that it
	// suits. Older templates could not.
	suited := t.CPUTemplate != "" && (built.Stepping == "" || slices.Contains(t.CPUModels, host.Model) || slices.Contains(t.CPUModels, fullModel(host)))
	if !suited && (built.Model != host.Model || detailed && built.Stepping != host.Stepping) {
		remedy := variantOrOverride
		if t.CPUTemplate != "" {
			remedy = "add " + fullModel(host) + " to the recipe's cpu_models if its cpu_template suits that CPU, or " + remedy
		}
		return refuse("the template was made on CPU model %s (%s), and the host has %s (%s): %s", fullModel(built), built.Name, fullModel(host), host.Name, remedy)
	}
	if detailed && built.Nested != host.Nested {
		kinds := map[bool]string{false: "bare metal", true: "a virtual machine"}
		return refuse("the template's builder was %s, and the host is %s: %s", kinds[built.Nested], kinds[host.Nested], variantOrOverride)
	}
	return nil
}

// fullModel is a CPU's model with its stepping, as "6/85/7".
func fullModel(cpu snapshotfmt.CPU) string {
	return strings.TrimSuffix(cpu.Model+"/"+cpu.Stepping, "/")
}

// missingFlags returns what the guest saw, and host cannot give it.
func missingFlags(t snapshotfmt.Platform, host []string) (missing []string) {
	// KVM supplies these, or they tell of the kernel's choices and not of the CPU.
	synthetic := strings.Fields("hypervisor x2apic tsc_known_freq tsc_reliable tsc_deadline_timer tsc_adjust arat cpuid cpuid_fault pti ibrs_enhanced")
	for _, flag := range t.GuestCPU.Flags {
		// So is one that the builder's host did not show, or its kernel had no name for.
		fromHardware := len(t.HostCPU.Flags) == 0 || slices.Contains(t.HostCPU.Flags, flag)
		if fromHardware && !slices.Contains(synthetic, flag) && !slices.Contains(host, flag) {
			missing = append(missing, flag)
		}
	}
	return missing
}
