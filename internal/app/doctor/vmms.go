package doctor

import (
	"fmt"

	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

func checkVMMs(p platform.Profile) []Check {
	checks := []Check{checkKVM(p)}
	missing := Warning
	if len(p.VMMs) == 0 {
		missing = Failure
	}
	for _, name := range []string{firecracker.Name, qemu.Name} {
		for _, info := range p.Installed(name) {
			check := Check{Name: name, Status: OK, Detail: describe(info)}
			if err := platform.Caution(info); err != nil {
				check.Status, check.Detail = Warning, check.Detail+", only for what is stored: "+err.Error()
			}
			checks = append(checks, check)
		}
		if why := p.Unusable[name]; why != "" {
			checks = append(checks, Check{Name: name, Status: missing, Detail: why})
		}
	}
	if infos := p.Installed(firecracker.Name); len(infos) > 0 {
		checks = append(checks, checkJailer(infos[0]), checkCgroups(firecracker.CheckCgroups()))
	}
	return checks
}

func describe(info vmm.Info) string {
	text := fmt.Sprintf("%s at %s, snapshot format %s", info.Version, info.Path, info.SnapshotVersion)
	if info.Emulated {
		text += ", in software emulation"
	}
	return text
}

func checkKVM(p platform.Profile) Check {
	switch {
	case !p.Virtualizes():
		return Check{"kvm", Warning, p.NoKVM, "turn virtualization on in the firmware, or use a bare-metal machine or one with nested virtualization"}
	case p.NoKVM != "":
		return Check{Name: "kvm", Status: Warning, Detail: p.NoKVM}
	}
	return Check{Name: "kvm", Status: OK, Detail: fmt.Sprintf("%s (model %s/%s), kernel %s", p.CPU.Name, p.CPU.Model, p.CPU.Stepping, p.Kernel)}
}

func checkJailer(info vmm.Info) Check {
	if info.Jailer == "" {
		return Check{"jailer", Warning, "not used: Firecracker has this user's rights, and only its seccomp filter confines it", "run as root, without SBX_JAILER=off"}
	}
	return Check{Name: "jailer", Status: OK, Detail: info.Jailer}
}

func checkCgroups(problem error) Check {
	if problem != nil {
		return Check{
			"cgroups", Warning, problem.Error() + ": VMMs get no CPU, memory or process limits, and cgroup v1 can add 180 ms to a restore",
			"boot with systemd.unified_cgroup_hierarchy=1",
		}
	}
	return Check{Name: "cgroups", Status: OK, Detail: "v2, with the cpu, memory and pids controllers"}
}
