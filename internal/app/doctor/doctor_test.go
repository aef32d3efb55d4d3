package doctor

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

func says(t *testing.T, r Report, parts ...string) {
	t.Helper()
	var text strings.Builder
	r.WriteText(&text)
	for _, part := range parts {
		if !strings.Contains(text.String(), part) {
			t.Errorf("%q is not in:\n%s", part, &text)
		}
	}
}

func reportOn(p platform.Profile) Report {
	r := Report{Checks: checkVMMs(p)}
	r.summarize(p, "work")
	return r
}

func TestVMMs(t *testing.T) {
	laptop := platform.Profile{
		NoKVM: "no vmx", Unusable: map[string]string{"firecracker": "no vmx"},
		VMMs: []vmm.Info{{Name: "qemu", Version: "7.2.1", Emulated: true}},
	}
	says(t, reportOn(laptop), "warning\tkvm\tno vmx", "nested virtualization", "can work with qemu 7.2.1", "no security boundary")

	laptop.VMMs, laptop.Unusable["qemu"] = nil, "install it"
	says(t, reportOn(laptop), "failure\tqemu\tinstall it", "cannot work")
	if reportOn(laptop).Err() == nil {
		t.Error("a machine with no VMM passes")
	}

	node := platform.Profile{
		CPU: snapshotfmt.CPU{Flags: []string{"vmx"}}, Unusable: map[string]string{"firecracker": "1.16.0 is bad"},
		VMMs: []vmm.Info{{Name: "firecracker", Version: "1.16.1"}},
	}
	says(t, reportOn(node), "ok\tkvm", "ok\tfirecracker\t1.16.1", "warning\tfirecracker\t1.16.0", "warning\tjailer", "can work with firecracker 1.16.1.")
	says(t, Report{Checks: []Check{checkCgroups(errors.New("v1"))}}, "warning\tcgroups", "180 ms", "unified_cgroup_hierarchy")
}

func TestBrokenSettings(t *testing.T) {
	dirs, err := home.Find(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(dirs.ConfigFile(), []byte("cache_sise: 1G\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("SBX_AGENT", dirs.ConfigFile())
	t.Setenv("SBX_KERNEL", dirs.ConfigFile())
	says(t, Report{Checks: []Check{checkConfig(dirs), checkAgent(), checkKernel(t.Context(), dirs)}},
		"failure\tconfig", "cache_sise", "failure\tsbxagent", "not a Linux program", "failure\tkernel", "not a vmlinux")

	says(t, Report{Checks: checkStorage(dirs)}, "\tcache\t"+dirs.Cache, "\treflinks\t")
	if left, _ := filepath.Glob(filepath.Join(dirs.Cache, "doctor*")); len(left) > 0 {
		t.Errorf("left %v", left)
	}
	says(t, Report{Checks: checkStorage(home.Dirs{Cache: dirs.ConfigFile()})}, "failure\tcache", "SBX_HOME")
}
