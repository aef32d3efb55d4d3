package qemu_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/vmmtest"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

func emulator(t testing.TB) vmm.Driver {
	path, err := exec.LookPath(qemu.Program())
	if err != nil {
		t.Skip(err)
	}
	info, err := qemu.Probe(t.Context(), path)
	if err != nil || !info.Emulated {
		t.Fatalf("Probe = %+v, %v", info, err)
	}
	return qemu.New(info)
}

func proc(t *testing.T, pid int, name string) string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestGuest(t *testing.T) {
	driver := emulator(t)
	template := vmmtest.Build(t, driver)
	template.Run(t)

	t.Run("Confined", func(t *testing.T) {
		t.Setenv("AWS_SECRET_ACCESS_KEY", "made-up")
		g := vmmtest.Start(t, driver, template.Spec(t, "scratch"))
		if !strings.Contains(proc(t, g.PID, "status"), "Seccomp:\t2") {
			t.Error("QEMU has no seccomp filter")
		}
		if strings.Contains(proc(t, g.PID, "environ"), "made-up") {
			t.Error("QEMU has its caller's credentials")
		}
		if session := strings.Fields(proc(t, g.PID, "stat"))[5]; session != fmt.Sprint(g.PID) {
			t.Errorf("QEMU %d is in session %s", g.PID, session)
		}
	})

	t.Run("SmallPages", func(t *testing.T) {
		if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
			t.Skip("this kernel has no transparent huge pages")
		}
		for _, small := range []bool{false, true} {
			spec := template.Spec(t, "scratch")
			spec.Restore.SmallPages = small
			g := vmmtest.Start(t, driver, spec)
			g.Expect("ping", "pong")
			mappings := proc(t, g.PID, "smaps")
			flags := regexp.MustCompile(`(?s)/memory\n.*?VmFlags:([^\n]*)`).FindStringSubmatch(mappings)[1]
			if strings.Contains(flags, "hg") == small {
				t.Errorf("SmallPages is %v, and guest memory has the flags %s", small, flags)
			}
			if others := strings.Count(mappings, " hg") - strings.Count(flags, " hg"); others != 0 {
				t.Errorf("%d other mappings ask for huge pages", others)
			}
		}
	})
}

func BenchmarkRestore(b *testing.B) {
	driver := emulator(b)
	spec := vmmtest.Build(b, driver).Spec(b, "scratch")
	vmmtest.Benchmark(b, driver, spec, "ping")
}
