package doctor

import (
	"testing"
	"testing/fstest"

	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
)

func TestKVMHosts(t *testing.T) {
	type files = map[string]string
	pods := files{"sys/fs/cgroup/kubepods.slice/cpu.weight": "2500\n"}
	for name, c := range map[string]struct {
		kernel string
		nested bool
		jail   vmm.Jail
		files  files
		want   string
	}{
		"new":                {kernel: "6.18.2"},
		"old":                {kernel: "5.10.0"},
		"nested":             {kernel: "6.18.2", nested: true, want: "warning\tnesting"},
		"6.1":                {kernel: "6.1.0-47", want: "fix: mount -o remount,favordynmods"},
		"6.8, safe CPU":      {kernel: "6.8.0", files: files{"sys/devices/system/cpu/vulnerabilities/itlb_multihit": "Not affected\n"}, want: "nx_huge_pages=never"},
		"6.1, remounted":     {kernel: "6.1.0", files: files{"proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"}},
		"6.1, no thread":     {kernel: "6.1.0", files: files{"sys/module/kvm/parameters/nx_huge_pages": "never\n"}},
		"beside pods":        {kernel: "6.18.2", files: pods, want: "cpu_weight: 2500"},
		"as heavy as pods":   {kernel: "6.18.2", files: pods, jail: vmm.Jail{CPUWeight: 2000}},
		"in the pods' group": {kernel: "6.18.2", files: pods, jail: vmm.Jail{CgroupParent: "kubepods.slice"}},
	} {
		t.Run(name, func(t *testing.T) {
			p := platform.Profile{Arch: "amd64", Kernel: c.kernel, VMMs: []vmm.Info{{Name: "firecracker", Jailer: "jailer"}}}
			p.CPU.Nested = c.nested
			root := fstest.MapFS{}
			for name, text := range c.files {
				root[name] = &fstest.MapFile{Data: []byte(text)}
			}
			checks := checkKVMHost(p, c.jail, root)
			if says(t, Report{Checks: checks}, c.want); c.want == "" && len(checks) > 0 {
				t.Errorf("got %v", checks)
			}
		})
	}
}

func TestAnOldFirecrackerOnlyRestores(t *testing.T) {
	p := platform.Profile{VMMs: []vmm.Info{{Name: "firecracker", Version: "1.15.1"}}}
	says(t, reportOn(p), "warning\tfirecracker\t1.15.1", "1.16.1 or later", "can work with firecracker 1.15.1")
	r := Report{Checks: checkVMMs(p)}
	r.summarize(forBuilds(p), "build")
	says(t, r, "cannot build")
}
