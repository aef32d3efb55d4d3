package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
)

// checkKVMHost warns of what makes guests slow on a host that has KVM. root is its filesystem.
func checkKVMHost(p platform.Profile, jail vmm.Jail, root fs.FS) (checks []Check) {
	if p.NoKVM != "" {
		return nil
	}
	if p.CPU.Nested {
		checks = append(checks, Check{
			"nesting", Warning, "this host is itself a virtual machine: guests' page faults cost more, and Firecracker is tested only on bare metal",
			"build templates on the same type of machine, and measure with sbxbuild doctor --selftest",
		})
	}
	checks = append(checks, checkVMCreation(p, root)...)
	if infos := p.Installed(firecracker.Name); len(infos) > 0 && infos[0].Jailer != "" {
		checks = append(checks, checkWeight(jail, root)...)
	}
	return checks
}

// read returns a kernel's file, or "" if it has none.
func read(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}

// checkVMCreation knows the kernels in which each new VM moves a thread between
// cgroups, and waits for every CPU to see it.
func checkVMCreation(p platform.Profile, root fs.FS) []Check {
	kernel, _ := release.Parse(p.Kernel)
	if p.Arch != "amd64" || kernel.Before(6, 0, 0) || !kernel.Before(6, 12, 0) ||
		read(root, "sys/module/kvm/parameters/nx_huge_pages") == "never" || strings.Contains(read(root, "proc/mounts"), "favordynmods") {
		return nil
	}
	fix := "mount -o remount,favordynmods /sys/fs/cgroup"
	if read(root, "sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected" {
		fix = "boot with kvm.nx_huge_pages=never, or " + fix
	}
	return []Check{{"vm creation", Warning, "Linux " + kernel.Series() + " is slow to create each VM, which delays every restore", fix}}
}

// checkWeight looks for the kubelet's cgroup beside ours. Its weight grows with the cores.
func checkWeight(jail vmm.Jail, root fs.FS) []Check {
	ours := cmp.Or(jail.CPUWeight, 100)
	for _, name := range []string{"kubepods.slice", "kubepods"} {
		if theirs, _ := strconv.Atoi(read(root, path.Join("sys/fs/cgroup", jail.CgroupParent, name, "cpu.weight"))); theirs > 2*ours {
			return []Check{{
				"cpu weight", Warning, fmt.Sprintf("all sandboxes together weigh %d and %s weighs %d, so busy pods starve every guest", ours, name, theirs),
				fmt.Sprintf("set cpu_weight: %d in config.yaml for an equal share", theirs),
			}}
		}
	}
	return nil
}
