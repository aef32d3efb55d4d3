package platform

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

var (
	fc15  = vmm.Info{Name: "firecracker", Version: "1.15.1", SnapshotVersion: "9.0.0"}
	fc16  = vmm.Info{Name: "firecracker", Version: "1.16.1", SnapshotVersion: "10.0.0"}
	fc162 = vmm.Info{Name: "firecracker", Version: "1.16.2", SnapshotVersion: "10.1.0"}
	qemu7 = vmm.Info{Name: "qemu", Version: "7.2.19", SnapshotVersion: "7.2"}
)

func iceLake(flags string) snapshotfmt.CPU {
	return snapshotfmt.CPU{Vendor: "GenuineIntel", Model: "6/106", Name: "Ice Lake", Flags: strings.Fields(flags)}
}

func TestMatch(t *testing.T) {
	type template = snapshotfmt.Platform
	emulated := template{Arch: "amd64", VMM: "qemu", VMMVersion: "7.2.4", SnapshotVersion: "7.2", Emulated: true}
	for name, c := range map[string]struct {
		change    func(*Profile, *template)
		overrides Overrides
		version   string   // of the VMM chosen
		refusal   []string // or what the error says
	}{
		"the builder's twin": {change: func(*Profile, *template) {}, version: "1.16.1"},
		"another architecture": {
			change: func(p *Profile, _ *template) { p.Arch = "arm64" }, refusal: []string{"amd64", "arm64"}},
		"another vendor, even overridden": {
			change:    func(p *Profile, _ *template) { p.CPU.Vendor = "AuthenticAMD" },
			overrides: Overrides{AllowEmulated: true, AllowOtherHost: true}, refusal: []string{"GenuineIntel", "AuthenticAMD"}},
		"a missing flag, even overridden": {
			change:    func(p *Profile, _ *template) { p.CPU = iceLake("sse2 vmx") },
			overrides: Overrides{AllowEmulated: true, AllowOtherHost: true}, refusal: []string{"lacks (avx512f)"}},
		"a flag that the guest never saw": {
			change: func(p *Profile, _ *template) { p.CPU = iceLake("avx512f sse2") }, version: "1.16.1"},
		"a builder that was itself a guest": {
			change: func(_ *Profile, t *template) { t.HostCPU = t.GuestCPU; t.GuestCPU = iceLake("hypervisor sse2") }, version: "1.16.1"},
		"another model": {
			change: func(p *Profile, _ *template) { p.CPU.Model = "6/143" }, refusal: []string{"6/106", "6/143", "--allow-other-host"}},
		"another model, overridden": {
			change: func(p *Profile, _ *template) { p.CPU.Model = "6/143" }, overrides: Overrides{AllowOtherHost: true}, version: "1.16.1"},
		"an older model behind a CPU template": {
			change: func(p *Profile, t *template) {
				t.CPUTemplate, t.GuestCPU, p.CPU = "T2S", iceLake("sse2"), iceLake("sse2 vmx")
				p.CPU.Model = "6/85"
			}, version: "1.16.1"},
		"another kernel series": {
			change: func(p *Profile, _ *template) { p.Kernel = "6.18.2" }, refusal: []string{"6.1.0-47-amd64", "6.18.2", "--allow-other-host"}},
		"another kernel, overridden": {
			change: func(p *Profile, _ *template) { p.Kernel = "6.18.2" }, overrides: Overrides{AllowOtherHost: true}, version: "1.16.1"},
		"a patched kernel": {change: func(p *Profile, _ *template) { p.Kernel = "6.1.0-59-amd64" }, version: "1.16.1"},
		"another snapshot format": {
			change: func(p *Profile, _ *template) { p.VMMs = []vmm.Info{fc15} }, refusal: []string{"10.0.0", "9.0.0", "SBX_FIRECRACKER", "rebuild"}},
		"several versions": {change: func(p *Profile, _ *template) { p.VMMs = []vmm.Info{fc15, fc162, fc16} }, version: "1.16.1"},
		"a newer reader":   {change: func(p *Profile, _ *template) { p.VMMs = []vmm.Info{fc15, fc162} }, version: "1.16.2"},
		"a patch release with a new format": {
			change: func(p *Profile, _ *template) {
				p.VMMs = []vmm.Info{{Name: "firecracker", Version: "1.16.2", SnapshotVersion: "11.0.0"}}
			},
			refusal: []string{"1.16.1", "11.0.0", "SBX_FIRECRACKER"}},
		"stored by 1.15":   {change: func(p *Profile, t *template) { p.VMMs, t.SnapshotVersion = []vmm.Info{fc16, fc15}, "9.0.0" }, version: "1.15.1"},
		"a newer snapshot": {change: func(_ *Profile, t *template) { t.SnapshotVersion = "10.1.0" }, refusal: []string{"10.1.0", "10.0.0"}},
		"no Firecracker": {
			change:  func(p *Profile, _ *template) { p.VMMs, p.Unusable = nil, map[string]string{"firecracker": "why"} },
			refusal: []string{"firecracker 1.16.1", "why"}},
		"an unknown VMM":               {change: func(_ *Profile, t *template) { t.VMM = "future" }, refusal: []string{"future"}},
		"emulated, beside Firecracker": {change: func(_ *Profile, t *template) { *t = emulated }, refusal: []string{"no security boundary", "--allow-emulated"}},
		"emulated, and allowed":        {change: func(_ *Profile, t *template) { *t = emulated }, overrides: Overrides{AllowEmulated: true}, version: "7.2.19"},
		"emulated, on any CPU": {
			change: func(p *Profile, t *template) {
				*t, *p = emulated, Profile{Arch: "amd64", NoKVM: "none", VMMs: []vmm.Info{qemu7}}
			}, version: "7.2.19"},
		"emulated by an older QEMU": {
			change: func(_ *Profile, t *template) { *t = emulated; t.SnapshotVersion = "7.1" }, refusal: []string{"7.1", "7.2", "PATH"}},
		"QEMU on KVM, without KVM": {
			change: func(p *Profile, t *template) { t.VMM, t.SnapshotVersion, p.NoKVM = "qemu", "7.2", "why" }, refusal: []string{"needs KVM", "why"}},
	} {
		t.Run(name, func(t *testing.T) {
			host := Profile{Arch: "amd64", Kernel: "6.1.0-47-amd64", CPU: iceLake("avx512f sse2 vmx"), VMMs: []vmm.Info{fc16, qemu7}}
			built := template{
				Arch: "amd64", VMM: "firecracker", VMMVersion: "1.16.1", SnapshotVersion: "10.0.0",
				HostKernel: host.Kernel, HostCPU: host.CPU, GuestCPU: iceLake("avx512f hypervisor newly_named sse2"),
			}
			c.change(&host, &built)
			info, err := host.match(built, c.overrides)
			if c.refusal == nil {
				if err != nil || info.Version != c.version || info.Emulated != built.Emulated {
					t.Fatalf("match = %+v, %v; want version %s", info, err, c.version)
				}
				return
			}
			if !errors.Is(err, ErrIncompatible) {
				t.Fatalf("got %v, want ErrIncompatible", err)
			}
			mentions(t, err, c.refusal...)
		})
	}
}

func mentions(t *testing.T, message any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if text := fmt.Sprint(message); !strings.Contains(text, part) {
			t.Errorf("%q is not in %q", part, text)
		}
	}
}
